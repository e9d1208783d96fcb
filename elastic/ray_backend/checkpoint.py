"""A checkpoint of ours as Ray Train's type."""

from ray.train import Checkpoint

from elastic.rundir.storage import Folder


def as_ray_checkpoint(folder: Folder) -> Checkpoint:
    return Checkpoint(folder.path, folder.filesystem)
