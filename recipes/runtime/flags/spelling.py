"""How the messages of the lower layers name an argument on the command line."""

import shlex

import yaml


def as_flag(path: str, value: object) -> str:
    """Spell a setting as a flag that can be pasted into a shell, such as `--data.columns '{label: null}'`."""
    if value is ...:
        return f"--{path}"
    if isinstance(value, str):
        return f"--{path} {shlex.quote(value)}"
    as_yaml = yaml.safe_dump(value, default_flow_style=True, allow_unicode=True, sort_keys=False, width=1000)
    return f"--{path} {shlex.quote(as_yaml.strip().removesuffix('...').strip())}"
