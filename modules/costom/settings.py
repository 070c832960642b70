"""A bridge's method and layers, from the arguments and from the export that it continues."""

from dataclasses import dataclass

from datamodules.errors import InputError, setting
from modules.backbone import ModelSource
from modules.backbone.lora_settings import merge_advice
from modules.costom.bridge import ENCODER_LEARNS, Method

WRITE_SHARE = 0.15  # of the model's depth


@dataclass(frozen=True)
class BridgeSettings:
    """What defines a bridge besides its weights."""

    method: Method
    read_layer: int
    write_layer: int
    depth: int  # the model's number of blocks

    @property
    def last_adapted_layer(self) -> int:
        """The last block with an adapter. An encoder needs none past its read layer."""
        return self.read_layer if self.method in ENCODER_LEARNS else self.depth - 1


def resolve_bridge_settings(
    source: ModelSource, name: str, method: Method | None, read_layer: int | None, write_layer: int | None
) -> BridgeSettings:
    """Fill in the arguments that are None from an export's settings, and refuse any that contradict the export.

    `name` is the model as the user gave it, for messages.
    """
    exported = source.settings
    last = source.depth - 1
    if source.adapter and exported.get("recipe") != "costom":
        raise InputError(f"{name} is an adapter, but not a bridge's. Merge it {merge_advice()}.")
    exported_method = exported.get("method", "costom")
    if source.adapter and method not in (None, exported_method):
        raise InputError(f"{name} was trained as {exported_method}. Drop {setting('model.method')}.")
    if read_layer is None:
        read_layer = exported.get("read_layer", last // 2)
    elif read_layer != exported.get("read_layer", read_layer):
        raise InputError(
            f"{name} was trained with read layer {exported['read_layer']}. Drop {setting('model.read_layer')}."
        )
    if write_layer is None:
        write_layer = exported.get("write_layer", min(read_layer, int(WRITE_SHARE * source.depth)))
    if not 0 <= read_layer <= last:
        raise InputError(f"{setting('model.read_layer', read_layer)} is out of range: {name} has layers 0 to {last}.")
    if not 0 <= write_layer < last:
        raise InputError(
            f"{setting('model.write_layer', write_layer)} is out of range: {name} has layers 0 to {last}, "
            f"and a block must follow the patch to read it. Choose from 0 to {last - 1}."
        )
    return BridgeSettings(method or exported_method, read_layer, write_layer, source.depth)
