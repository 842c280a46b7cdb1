"""Training logs, and the status that they give."""

from ds_guard.logs.parser import LineBuffer, LogParser


def parse(text, piece=2**20):
    data = text.encode() if isinstance(text, str) else text
    parser, buffer = LogParser(), LineBuffer()
    for start in range(0, len(data), piece):
        parser.feed(buffer.add(data[start : start + piece]))
    return parser.status(max_nonfinite=3)


def bar(step, total, label="", postfix=""):
    return f"\r{label}{100 * step // total:3d}%|██   | {step}/{total} [00:10<1:01:30,  2.00s/it{postfix}]"
