"""Small data files, and the text that a model sees of them."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq

import realplan
from realplan.runtime.data.dataset import Dataset
from tests import tiny

USER, REPLY, OTHER = ({"role": r, "content": c} for r, c in [("user", "Hi"), ("assistant", "Yes"), ("assistant", "No")])
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2}}}]}
SYSTEM = {"role": "system", "content": "Arr"}
RESULT = {"role": "tool", "content": "4"}


def write(path, content):
    """Writes rows in the format that the name says, or else the text or the bytes as they are."""
    if not isinstance(content, list):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(content), path)
    elif path.suffix == ".csv":
        cells = [[json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()] for row in content]
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([content[0], *cells])
    else:
        tiny.write_lines(path, content)
    return path


def dataset_of(
    folder, content, name="data.jsonl", algorithm="sft", prompt=64, response=64, template=tiny.CHAT_TEMPLATE, **data
):
    job = realplan.load_job(
        {
            "algorithm": algorithm,
            "models": {"actor": "llama-3-8b"},
            "cluster": {"device": "cpu", "devices_per_node": 1},
            "batch": {"prompts": 2},
            "lengths": {"prompt": prompt, "response": response},
            "data": {"path": str(write(folder / name, content)), **data},
        }
    )
    return Dataset(job.data, job, tiny.chat_tokenizer(template))


def seen(dataset):
    """Each row that is used, as the text of its prompt and of each response."""
    decode, rows = tiny.chat_tokenizer().decode, []
    for row, prompt_tokens, response_tokens in dataset.usable_lengths():
        prompt, responses = dataset.tokens(row)
        assert (prompt_tokens, response_tokens) == (len(prompt), tuple(map(len, responses)))
        rows.append(tuple(map(decode, (prompt, *responses))))
    return rows
