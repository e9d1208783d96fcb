"""The configs that come with the package, and which file a config's name means."""

import os
import re
from pathlib import Path

from elastic.errors import ConfigError
from elastic.util.printable import printable

# In a clone this is a link to the top-level `conf`. A build copies the files into the package.
_FOLDER = Path(__file__).parents[1] / "conf"


def bundled_configs() -> dict[str, Path]:
    """Their files, by name."""
    return {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}


def require_bundled_configs() -> None:
    if not bundled_configs():
        raise ConfigError(
            "This install of elastic-trainer has no bundled configs, as happens when it is built "
            "from a zip archive, which loses the link elastic/conf. Install it from a clone or a "
            ".tar.gz, or give the path of a config file."
        )


def find_config(given: str, folder: str = "") -> str:
    """The file that `given` means: itself, else for a bare name NAME.y[a]ml, else a bundled one.

    Files of the user's are looked for in `folder`, by default the current one.
    """
    path = os.path.join(folder, os.path.expanduser(given))
    # A folder of that name, such as one with the data, is no config. A pipe is one.
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    bundled = bundled_configs()
    if re.fullmatch(r"[\w-]+", given):
        for own in filter(os.path.isfile, (f"{path}.yaml", f"{path}.yml")):
            return own
        require_bundled_configs()
        if given in bundled:
            return str(bundled[given])
        raise ConfigError(
            f"Cannot read the config {given}: it is no file, and no bundled config. Those are: "
            f"{', '.join(bundled)}."
        )
    # No stand-in for a file's name: the user may have edited one, and be in the wrong folder.
    if (name := Path(given).stem) in bundled and not os.path.exists(path):
        raise ConfigError(
            f"Cannot read the config {printable(given)}: No such file or directory. For the "
            f"bundled one, give just its name, {name}. `elastic init {name}` copies it out."
        )
    return path
