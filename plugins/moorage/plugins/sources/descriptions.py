"""Describes a model as the SDK does, and adds what is known of Ollama's layouts and renderers."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from moorage.plugins.sources.translation.layouts import layout_of
from moorage.plugins.sources.translation.renderers import template_for
from moorage.sdk import Config, Model, Problem, gguf
from moorage.sdk.store import StoreReader


class Reader(StoreReader):
    @staticmethod
    def own(config: Config) -> "Reader":
        return Reader(StoreReader.own(config).root, config.home)

    def describe(
        self, name: str, files: Sequence[Path], *, projector: Path | None, template: str | None, renderer: str
    ) -> Model:
        return describe(
            name, files, projector=projector, template=template, renderer=renderer, home=self.home
        )


def describe(
    name: str,
    files: Sequence[Path],
    *,
    projector: Path | None = None,
    template: str | None = None,
    renderer: str = "",
    home: str | None = None,
) -> Model:
    model = gguf.describe(name, files, projector=projector, template=template, home=home)
    notices = []
    if template is None and not gguf.summarize(files[0], home).has_template:
        if not (template := template_for(renderer, model.details)) and renderer:
            template, notices = template_for("", model.details), [_no_renderer(name, renderer)]
        if template:
            model = gguf.describe(name, files, projector=projector, template=template, home=home)

    layouts = [layout_of(path, home) for path in files]
    faults = [layout.problem for layout in layouts if layout.problem]
    layouts += [layout_of(Path(model.projector), home)] if model.projector else []
    copies = [layout.copy for layout in layouts if layout.copy]
    capabilities = model.details.capabilities
    if "completion" in capabilities and "vision" not in capabilities and any(copy.sees for copy in copies):
        capabilities += ("vision",)
    return structs.replace(
        model,
        details=structs.replace(model.details, capabilities=capabilities),
        metadata_overrides={model.files[0]: layouts[0].overrides} if layouts[0].overrides else {},
        problems=(
            *faults,
            *model.problems,
            *(notice for copy in copies for notice in copy.notices()),
            *notices,
        ),
    )


def _no_renderer(name: str, renderer: str) -> Problem:
    return Problem(
        code="template_missing",
        message=f'{name} relies on Ollama\'s "{renderer}" renderer, for which Moorage has no template.',
        remedy="Set `template` for it in the config, or get its GGUF from Hugging Face.",
        severity="notice",
    )
