"""Texts in files of their own: beside each recording, in a corpus's lists, or where a line says."""

import os
import re
from collections.abc import Callable, Sequence

from torchdata_ext.speech.manifests.locate import Bases
from torchdata_ext.speech.manifests.records import Block, stem
from torchdata_ext.speech.manifests.text import bad_line, pairs, read_lines
from torchdata_ext.storage import dependencies, paths
from torchdata_ext.storage.remote.batches import map_in_threads
from torchdata_ext.storage.remote.urls import is_url

SUFFIXES = (".normalized.txt", ".txt", ".lab")
"""What follows a recording's stem in the name of its transcript, best first."""

Note = Callable[[str, str], object]
"""A function that keeps a warning for the user, given its kind and its text."""

_CHAPTER = re.compile(r"([0-9]+-[0-9]+)-[0-9]+")
_TIMIT = re.compile(r"0 [0-9]{4,} (?=[^\W\d])")  # It begins with the recording's bounds in samples.
# Audacity's labels have seconds, and HTK's have units of 100 ns.
_TIMED_LABEL = re.compile(r"\s*([0-9]+\.[0-9]+\s+[0-9]+\.[0-9]+|[0-9]+\s+[0-9]{5,})(\s|$)")


def _lines(path: str) -> list[str]:
    return [line.strip() for block in read_lines(path) for line in block.texts]


def transcript_in(lines: Sequence[str]) -> str | None:
    """Return the text in a recording's own text file, or None if that has timed labels."""
    if len(lines) == 1 and (bounds := _TIMIT.match(lines[0])):
        return lines[0][bounds.end() :]
    if lines and all(map(_TIMED_LABEL.match, lines)):
        return None
    return " ".join(lines)


def beside(recordings: Sequence[str], note: Note) -> list[str | None] | None:
    """Return the texts of recordings that have no manifest, or None if none has any."""
    texts: dict[str, str] = {}
    text_files: dict[str, str] = {}
    corpora = set()
    for folder, audio in {os.path.dirname(path): path for path in recordings}.items():
        found = dependencies.matches(folder, "*.[tTlL][xXaA][tTbB]")
        text_files.update((path[:-4] + path[-4:].lower(), path) for path in found)
        chapters = [path for path in found if path.endswith(".trans.txt")]
        for listing in chapters or _unlisted_chapter(folder, audio, note):
            texts.update({paths.join(folder, key): text for _, key, text in pairs(listing)})
        corpora.add(os.path.dirname(os.path.dirname(folder)))
    for audio in corpora:  # MLS keeps them beside the folder `audio`.
        listing = paths.join(os.path.dirname(audio), "transcripts.txt")
        if os.path.basename(audio) == "audio" and dependencies.isfile(listing):
            texts.update(
                {
                    paths.join(audio, *key.split("_")[:2], key): text
                    for _, key, text in pairs(listing)
                }
            )
    if not (texts or text_files):
        return None

    def text_of(path: str) -> str | None:
        name = paths.join(os.path.dirname(path), stem(path))
        if name in texts:
            return texts[name]
        own = (text_files[name + suffix] for suffix in SUFFIXES if name + suffix in text_files)
        for file in own:
            text = transcript_in(_lines(file))
            if text is not None:
                return text
        return None

    if not is_url(recordings[0]):
        return list(map(text_of, recordings))
    paths.look_up(text_files.values())
    return list(map_in_threads(text_of, recordings))


def _unlisted_chapter(folder: str, audio: str, note: Note) -> list[str]:
    """Look for LibriSpeech's transcript by name, since a folder we can't list looks empty."""
    chapter = _CHAPTER.fullmatch(stem(audio))
    if chapter is None:
        return []
    listing = paths.join(folder, f"{chapter[1]}.trans.txt")
    try:
        return [listing] if dependencies.isfile(listing) else []
    except PermissionError:
        dependencies.never_holds()
        note("transcripts", f"{audio} has no text, since access to {listing} is denied.")
        return []


class TextFile(str):
    """This is the path of a transcript, which stands in a record in place of the text."""


def with_files_read(manifest: str, block: Block, bases: Bases) -> Block:
    """Return the block with the content of each text file that it has in place of a text."""
    texts = block.texts or []
    if _are_paths(texts, bases):
        texts = [TextFile(text) if text else None for text in texts]
    elif TextFile not in set(map(type, texts)):
        return block
    names = [text for text in texts if isinstance(text, TextFile) and not paths.is_absolute(text)]
    bases.choose(names, lambda base, name: dependencies.isfile(paths.join(base, name)))

    def content(number: int | str, text: str | None) -> str | None:
        if not isinstance(text, TextFile):
            return text
        if not dependencies.isfile(path := paths.name_of(paths.join(bases.folders[0], text))):
            raise bad_line(
                manifest, number, f"its text file {text!r} is not in {' or '.join(bases.folders)}"
            )
        return " ".join(_lines(path))

    return block._replace(texts=list(map(content, block.numbers, texts)))


def _are_paths(texts: Sequence[str | None], bases: Bases) -> bool:
    first = next(filter(None, texts), None)
    if first is None or not all(text.lower().endswith(SUFFIXES) for text in texts if text):
        return False
    # A sentence may end in a file's name.
    return (
        " " not in first
        or "/" in first
        or any(dependencies.isfile(paths.join(base, first)) for base in bases.folders)
    )
