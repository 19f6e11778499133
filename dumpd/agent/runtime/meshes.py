"""Reads where this rank lies in a device mesh, and how a DTensor is spread over one."""

from typing import Any

from dumpd.store.format.records import Placement


def placements_of(dtensor: Any) -> tuple[Placement, ...]:
    places = mesh_places(dtensor.device_mesh).items()
    return tuple(
        Placement(axis, index, size, *_placement_kind(placement))
        for (axis, (index, size)), placement in zip(places, dtensor.placements, strict=False)
    )


def mesh_places(mesh: Any) -> dict[str, tuple[int, int]]:
    """Gives this rank's index and the size, along each axis of a device mesh."""
    names = mesh.mesh_dim_names or [f"mesh{axis}" for axis in range(mesh.ndim)]
    return {names[axis]: (index, mesh.size(axis)) for axis, index in enumerate(mesh.get_coordinate() or ())}


def _placement_kind(placement: Any) -> tuple[str, int | None]:
    if placement.is_replicate():
        return "replicate", None
    if type(placement).__name__ == "Shard":
        return "shard", placement.dim
    if type(placement).__name__ == "Partial" and placement.reduce_op == "sum":
        return "partial", None
    return repr(placement), None
