"""The libraries of the extra `pretrained`, which are imported when they are first needed."""

import importlib
from pathlib import Path
from typing import Any

from nonvacuous.core.errors import InputError, first_line
from nonvacuous.pretrained.declared import TOKENIZER


def optional(library: str) -> Any:
    """Import a library, or say how to install it."""
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise InputError(
            f"This needs {library}. Install it with: pip install 'nonvacuous[pretrained]'"
        ) from error


def read_tokenizer(folder: Path) -> Any:
    """A checkpoint's own tokenizer."""
    library = optional("tokenizers")
    try:
        return library.Tokenizer.from_file(str(folder / TOKENIZER))
    except Exception as error:
        raise InputError(f"Cannot read {folder / TOKENIZER}: {first_line(error)}.") from error
