"""Checkpoints as a stranger could make them: any contents, under hashes that are right."""

import json

import xxhash


def manifest_of(folder):
    raw = json.loads((folder / "manifest.json").read_bytes())
    del raw["hash"]
    return raw


def replace(path, data):
    path.unlink()
    path.write_bytes(data)


def forge(folder, raw):
    """`raw` is the manifest without its hash, as a dict or as JSON text."""
    body = (raw if isinstance(raw, bytes) else json.dumps(raw).encode())[1:]
    replace(folder / "manifest.json", b'{"hash":"%s",%s' % (xxhash.xxh3_128_hexdigest(body).encode(), body))


def forge_file(folder, entry, data):
    """Put `data` into the file that this entry of a manifest lists, and update the entry."""
    replace(folder / entry["path"], data)
    entry.update(size=len(data), hash=xxhash.xxh3_128_hexdigest(data))
