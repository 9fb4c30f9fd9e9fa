"""Makes the body of an embeddings or rerank request."""

from tracekit.common.jsonio import Json, dumps, loads
from tracekit.content.batches import generated_texts
from tracekit.content.filler import Filler
from tracekit.content.render import Template, TraceMessage
from tracekit.replayer.plan import RequestSettings, template_key
from tracekit.replayer.worker.schedule import Task
from tracekit.wire.apis.batches import BatchApi
from tracekit.wire.cache_keys import set_cache_salt


def batch_body(
    api: BatchApi, task: Task, settings: RequestSettings, filler: Filler, salt: str | None
) -> tuple[bytes, int]:
    """The body, and how many texts it has. Recorded texts get no words of salt, which would double a short query."""
    row, messages = task.row, _messages(task)
    model = settings.models.get(row.model or "")
    options: Json = {api.messages_field: []} if row.options is None else loads(row.options)
    if row.options is None:
        template = settings.templates.get(template_key(api.name, model), Template())
        texts = generated_texts(api, messages, filler, salt, template, settings.context_tokens.get(model or ""))
    else:
        texts = [(each.role, (each.json or "").encode()) for each in messages]
    wanted, recorded = settings.batch_fields.get(api.name), api.batch_field(options)
    if wanted and recorded and wanted != recorded:
        options[wanted] = options.pop(recorded)
        texts = [(role, dumps(api.read(loads(text)).text)) for role, text in texts]  # not all servers take objects
    if model is not None:
        api.set_model(options, model)
    if salt is not None and api.name in settings.profile.cache_salt:
        set_cache_salt(options, salt)
    return api.join(texts, None, options), max(len(texts) - api.has_query, 0)


def _messages(task: Task) -> list[TraceMessage]:
    row = task.row
    before = [] if row.base is None else _messages(task.family.tasks[row.base])[: row.keep]
    return [*before, *row.added]
