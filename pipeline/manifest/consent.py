"""What in a manifest needs --trust: a command, and any setting not known to be inert."""

from pipeline.engines.command_template import shown
from pipeline.engines.flag_words import flag_word
from pipeline.manifest.environment import is_listed, is_withheld
from pipeline.manifest.launch_command import engine_of
from pipeline.manifest.schema import Profile


def needs_consent(profile: Profile) -> list[str]:
    """A withheld variable needs none: its value is the user's own, which is inherited anyway."""
    serving, flags = engine_of(profile).serving, profile.flag_values.items()
    risky = [flag_word(name) for name, value in flags if not serving.is_inert_flag(name, value)] + [
        name
        for name, value in profile.env.items()
        if not is_withheld(name, value) and not is_listed(name, value, serving.inert_variables)
    ]
    return (
        [f"the command `{shown(profile.engine_command)}`", *risky]
        if profile.engine_command
        else risky
    )
