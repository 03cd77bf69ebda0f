"""Which of a manifest's flags and variables need --trust: all that are not known to be inert."""

from pipeline.engines.lookup import engine_named
from pipeline.manifest.environment import is_listed, is_withheld
from pipeline.manifest.schema import Profile


def needs_consent(profile: Profile) -> list[str]:
    """A withheld variable needs none: its value is the user's own, which is inherited anyway."""
    serving, flags = engine_named(profile.engine).serving, profile.flag_values.items()
    return [f"--{name}" for name, value in flags if not serving.is_inert_flag(name, value)] + [
        name
        for name, value in profile.env.items()
        if not is_withheld(name, value) and not is_listed(name, value, serving.inert_variables)
    ]
