"""Spaces as nodes describe them."""

from kvcairn.model.identity import SpaceInfo


def differences(ours: SpaceInfo, theirs: SpaceInfo) -> dict[str, tuple[str, str]]:
    names = [name for name in ours.fields | theirs.fields if ours.fields.get(name) != theirs.fields.get(name)]
    if any(name.startswith("settings.") for name in names):
        names.remove("settings")
    return {name: (ours.fields.get(name, "unset"), theirs.fields.get(name, "unset")) for name in names}
