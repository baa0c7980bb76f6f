"""How the name of a folder, file, class or function stands for pytest's tests within it."""

import os
import re


def enclosing(node_id: str) -> "list[str]":
    """Every name that covers this id: itself, and its function, class, file and folders."""
    path, separator, rest = node_id.partition("::")
    function = path + separator + rest.partition("[")[0]
    names = [function[: found.start()] for found in re.finditer("/|::", function)]
    names += [function, node_id]
    if separator:
        names.append(re.sub(r"@[^\]/:]*$", "", node_id))  # xdist appends a test's group
    if " " in node_id[len(function) :]:  # SWE-bench's lists cut an id at its first space
        names.append(function + node_id[len(function) :].partition(" ")[0])
    return names


def normal_name(name: str) -> str:
    path, separator, rest = name.partition("::")
    return os.path.normpath(path) + separator + rest
