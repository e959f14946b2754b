import django
import shop
from django.conf import settings
from django.db import connection, models
from django.test.utils import CaptureQueriesContext

settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
)
django.setup()


class Passage(models.Model):
    title = models.TextField()
    content = models.TextField()
    answer = models.TextField()
    parent = models.ForeignKey("self", models.CASCADE, null=True)

    class Meta:
        app_label = "shop"


with connection.schema_editor() as editor:
    editor.create_model(Passage)
Passage.objects.create(title="policy.pdf", content=shop.POLICY, parent_id=1)
rows = Passage.objects.defer("answer")
len(rows)

with CaptureQueriesContext(connection) as queries:
    shop.record("django", {"answer": "Yes.", "references": rows, "later": Passage.objects.all()})
    shop.record("django row", rows[0])
assert not queries.captured_queries
