"""Visit a site made of the manual's Django views, which the test adds, and print the replies."""

import json
import time
from importlib import import_module

import django
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.management import call_command
from django.test import Client
from django.urls import path

settings.configure(
    SECRET_KEY="for a test",
    ALLOWED_HOSTS=["testserver"],
    ROOT_URLCONF=__name__,
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    INSTALLED_APPS=[f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
)
django.setup()
call_command("migrate", verbosity=0)
views = import_module(".views", __package__)
urlpatterns = [path("chat", views.chat), path("failures", views.failures)]

ann, stranger = Client(raise_request_exception=False), Client()
ann.force_login(get_user_model().objects.create(pk=7, username="ann"))
reply = ann.post("/chat", {"question": "Can I return this?"}).json()

deadline = time.monotonic() + 30
while not (failures := ann.get("/failures").json()["failures"]) and time.monotonic() < deadline:
    time.sleep(0.05)

seen = {
    "reply": reply,
    "failures": failures,
    "strangers_failures": stranger.get("/failures").json()["failures"],
    "crash": ann.post("/chat", {"question": "Crash"}).status_code,
}
print(json.dumps(seen))
