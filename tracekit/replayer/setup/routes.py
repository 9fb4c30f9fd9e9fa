"""Decides which of the server's APIs each of the trace's goes to, and learns what the server accepts there."""

from collections.abc import Callable

from msgspec.structs import replace

from tracekit.common.errors import InputError
from tracekit.replayer.plan import RequestSettings, template_key
from tracekit.replayer.setup.caller import Caller
from tracekit.replayer.setup.check import Checked, check_bodies
from tracekit.replayer.setup.probe import Probe
from tracekit.replayer.setup.survey import Kind, Survey
from tracekit.wire.apis import APIS, DEFAULT_API, stand_ins

_MOST_REFUSED = 0.01  # of the requests; with more, the run's verdict could only be `failing`


def require_convertible(survey: Survey, asked_api: str | None) -> None:
    for kind in survey.kinds:
        if asked_api not in (None, kind.api) and not survey.can_convert(kind.api):
            raise InputError(
                f"{survey.trace.name} has {kind.api} requests with token ids or lists of prompts, which {asked_api}"
                ' cannot carry. Leave out --api, or replay the text-free copy that "tracekit anonymize" makes.'
            )


class Routes:
    def __init__(self, caller: Caller, survey: Survey, settings: RequestSettings, asked_api: str | None) -> None:
        self._caller, self._survey, self._asked_api = caller, survey, asked_api
        self.settings = settings
        self.apis: dict[str, str] = {}  # the one to use, by the recorded one
        self._probes: dict[str, Probe] = {}  # by `template_key`

    def find(self, say: Callable[[str], None], *, must_be_accepted: bool) -> None:
        for recorded in dict.fromkeys(kind.api for kind in self._survey.kinds):
            kinds = [kind for kind in self._survey.kinds if kind.api == recorded]
            api, checked = self._choose(kinds[0], say)
            self.apis[recorded] = api
            self.settings = replace(self.settings, unstreamed=self.settings.unstreamed | checked.unstreamed)
            if checked.unstreamed:
                say("The server refuses to stream some of the requests, so they go as recorded and have no TTFT.")
            if self._is_refused(checked) and must_be_accepted:
                raise InputError(
                    f"{self._refusal(checked)}\nIf it needs a header or a field, add it with --header or --extra-body."
                    " --no-check sends them anyway."
                )
            if checked.refusals:
                say(self._refusal(checked))
            for kind in kinds:
                self._learn(api, kind)

    def _choose(self, kind: Kind, say: Callable[[str], None]) -> tuple[str, Checked]:
        """The first API that takes the bodies or, if none does, the first that the server has."""
        wanted = self._asked_api or kind.api
        others = [api.name for api in stand_ins(APIS[wanted])] if self._survey.can_convert(kind.api) else []
        why_not = self._probe(wanted, kind).missing_route
        if why_not and self._asked_api:
            has = next((api for api in others if not self._probe(api, kind).missing_route), None)
            mend = f"It has {has}: give its base URL and no --api." if has else "Check --url and --model."
            raise InputError(f"{why_not}. {mend}")
        first: tuple[str, Checked] | None = None
        for api in [wanted] if self._asked_api else [wanted, *others]:
            # Engines translate their other APIs into chat, so a body that one refuses has only that to hope for.
            if (first and api != DEFAULT_API.name) or self._probe(api, kind).missing_route:
                continue
            checked = check_bodies(self._caller, self._survey, self.settings, kind.api, api)
            if not self._is_refused(checked):
                if api != wanted:
                    say(f"{why_not}. So the trace's {wanted} requests go to the server's {api} API.")
                return api, checked
            first, why_not = first or (api, checked), why_not or self._refusal(checked).rstrip(".")
        if first is None:
            raise InputError(f"{why_not}. Check --url and --model.")
        return first

    def _probe(self, api: str, kind: Kind) -> Probe:
        """Leaves out of the profile whatever the server refuses on that API."""
        key = template_key(api, self.settings.models.get(kind.model or ""))
        if key not in self._probes:
            probe = self._probes[key] = Probe(self._caller, self.settings, api, kind.model)
            self.settings = replace(self.settings, profile=probe.accepted_profile())
        return self._probes[key]

    def _learn(self, api: str, kind: Kind) -> None:
        probe, key = self._probe(api, kind), template_key(api, self.settings.models.get(kind.model or ""))
        if probe.missing_route:
            raise InputError(f"{probe.missing_route}. Check --model.")
        if api == kind.api and self._survey.chains_replies(api):
            self.settings = replace(self.settings, stores_responses=probe.stores_responses())
        if kind.has_generated and key not in self.settings.templates and (template := probe.template()):
            self.settings = replace(self.settings, templates=self.settings.templates | {key: template})

    def _is_refused(self, checked: Checked) -> bool:
        return checked.refused_requests > _MOST_REFUSED * self._survey.requests

    def _refusal(self, checked: Checked) -> str:
        worst = max(checked.refusals, key=lambda refusal: refusal.requests)
        share = f"{checked.refused_requests:,} of the trace's requests"
        return f"The server refuses bodies like those of {share}. To request {worst.request} it says: {worst.said}."
