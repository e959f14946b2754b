from flask import Blueprint, redirect, render_template, url_for
from werkzeug import Response

blueprint = Blueprint(
    "pages",
    __name__,
    template_folder="templates",
    static_folder="static",
    static_url_path="/audit/static",
)


@blueprint.get("/")
def home() -> Response:
    return redirect(url_for("pages.index"))


@blueprint.get("/audit/")
def index() -> str:
    return render_template("base.html")
