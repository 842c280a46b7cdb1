"""A file's bytes get the verdict that DeepSpeed and Accelerate themselves give."""

import json

from ds_guard.config.reading import read_document

TEXT = '{\n  "train_batch_size": 2,\n  "_note": "caf\u00e9"\n}\n'
FILES = {
    **{
        name: TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "latin-1")
    },
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": b"train_batch_size: 2 # two\r_note:\r  '''\r  a\r  b\r  '''\r",
    "two marks": f"\ufeff{TEXT}".encode("utf-8-sig"),
    "empty": b"",
    "huge number": TEXT.replace("2", "1e999").encode(),
    "open comment": f"{TEXT}/*".encode(),
    "python": b'{"train_batch_size": 2e0,\n"_on": False,\n}',
}


def read_with_both(paths):
    from accelerate.utils.deepspeed import HfDeepSpeedConfig
    from deepspeed.runtime.config import DeepSpeedConfig

    def attempt(read, path):
        try:
            return json.dumps(read(path))
        except Exception:
            return None

    readers = (lambda path: DeepSpeedConfig(path)._param_dict, lambda path: HfDeepSpeedConfig(path).config)
    return [[attempt(read, path) for read in readers] for path in paths]


def test_encodings_and_line_endings(one_rank, tmp_path):
    for name, data in FILES.items():
        (tmp_path / name).write_bytes(data)
    (verdicts,) = one_rank.run(read_with_both, [str(tmp_path / name) for name in FILES])
    for name, (by_deepspeed, by_accelerate) in zip(FILES, verdicts, strict=True):
        document = read_document(tmp_path / name)
        assert (None if document.unreadable else json.dumps(document.data)) == by_deepspeed, name
        if by_deepspeed:
            assert bool(document.not_strict_json) == (by_accelerate is None), name
