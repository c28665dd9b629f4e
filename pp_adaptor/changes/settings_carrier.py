"""A config on its way from one library to another, and how each of the two reads it."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from ..conventions import rope
from ..conventions.config import Config, of_the_text, with_setting
from ..conventions.windows import WindowRule
from ..families.family import Family
from ..families.schema import Build, HuggingFace
from ..model.notes import Notes

_ROPE_KEYS = ("rope_scaling", "rope_local_base_freq", "partial_rotary_factor")


@dataclass(frozen=True)
class ConfigReader:
    """How one library's model of one architecture reads a config."""

    title: str
    fixed: Config
    """The values that it computes with, whatever the config says."""
    defaults: Config
    agrees_only_at: dict[str, list[object]]
    windows: WindowRule | None
    build: Build = field(default_factory=Build)
    is_transformers: bool = False


def reader_of_transformers(spec: HuggingFace) -> ConfigReader:
    return ConfigReader(
        title="transformers",
        fixed=spec.ignores,
        defaults=spec.defaults,
        agrees_only_at=spec.agrees_only_at,
        windows=spec.windows,
        is_transformers=True,
    )


def reader_of_build(family: Family, spec: HuggingFace, config: Config, ep: int) -> ConfigReader:
    build = family.build
    fixed = spec.their_fixed | build.computes_with | build.ignores
    if ep == 1:
        fixed |= build.ignores_without_ep
    for flag, values in build.ignores_with.items():
        if of_the_text(config).get(flag):
            fixed |= values
    return ConfigReader(
        title=family.library.title,
        fixed=fixed,
        defaults=build.defaults,
        agrees_only_at=build.agrees_only_at,
        windows=build.windows or spec.windows,
        build=build,
    )


def spell_setting(key: str, value: object) -> str:
    if isinstance(value, str):
        return f"{key}={value}"
    return f"{key}={json.dumps(value, ensure_ascii=False)}"


@dataclass
class Carrier:
    """Holds the config while it is adjusted, and tells the user of each adjustment."""

    config: Config
    source: ConfigReader
    target: ConfigReader
    spec: HuggingFace
    layer_count: int
    is_source_known: bool
    """If it is not, the source's library is only the likeliest one, and nothing is changed."""
    notes: Notes
    is_restated: bool = False

    @property
    def settings(self) -> Config:
        """The language model's settings, with those of rope in their flat spelling."""
        return of_the_text(rope.flat(self.config, self.spec.rope_by_layer))

    def update(self, values: Config) -> None:
        """Changes values without a word. It is for changes that leave the model as it is."""
        if not self.is_source_known:
            return
        if any(key in values for key in _ROPE_KEYS):  # The nested spelling would outrank them.
            self.config = rope.flat(self.config, self.spec.rope_by_layer)
        for key, value in values.items():
            self.config = with_setting(self.config, key, value)

    def restate(self, values: Config, reason: str) -> None:
        """Changes values, so that the target's library computes what the source's did."""
        if not self.is_source_known:
            self.warn(reason)
            return
        self.update(values)
        self.is_restated = True
        spelled = ", ".join(spell_setting(key, value) for key, value in values.items())
        self.notes.add_notice(f"{reason}, so the target's config has {spelled}")

    def warn(self, reason: str) -> None:
        if self.is_source_known:
            self.notes.add_notice(f"warning: {reason}, so the target computes something else")
            return
        self.notes.add_notice(
            f"warning: {reason}. If {self.source.title} built this model, the target computes "
            "something else. Name its library with --src_library."
        )
