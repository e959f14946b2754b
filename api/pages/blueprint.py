"""The blueprint on which every page registers its routes."""

from flask import Blueprint

blueprint = Blueprint(
    "pages",
    __name__,
    template_folder="templates",
    static_folder="static",
    static_url_path="/audit/static",
)
