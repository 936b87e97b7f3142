import json

from hypothesis import given
from hypothesis import strategies as st

from tests.server import tokenmill
from tokenmill.batch_files import read_lines


def line(id, prompt="Hi"):
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": prompt}], "seed": 1, "max_tokens": 5}
    return json.dumps(
        {"custom_id": id, "method": "POST", "url": "/v1/chat/completions", "body": body}, ensure_ascii=False
    )


def records(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


@given(
    st.lists(st.text(), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r\n \r\n"]),
)
def test_files_as_people_save_them_read_as_clean_ones(prompts, encoding, end):
    texts = [line(str(index), prompt) for index, prompt in enumerate(prompts)]
    clean, saved = "\n".join(texts).encode(), (end.join(texts) + end).encode(encoding)
    expected = [(found.id, found.body) for found in read_lines(clean, "m")]
    assert [(found.id, found.body) for found in read_lines(saved, "m")] == expected
    assert [body["messages"][0]["content"] for _, body in expected] == prompts


@given(st.binary())
def test_any_bytes_are_lines_with_problems(content):
    assert all(found.problem for found in read_lines(content, "m"))


def test_bad_lines_get_records_and_a_run_resumes(exported, tmp_path):
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    texts = [
        line("a"),
        "{broken",
        "",
        line("a", "Again"),
        line("b", "x" * 9000),
        line("c", "é"),
        *map(line, "defg"),
    ]
    requests.write_bytes("\n".join(texts).encode("latin-1"))
    assert (
        "5 answered, 4 failed" in tokenmill("batch", exported(), requests, "-o", results, check=True).stderr
    )
    whole = records(results)
    assert sorted(record["error"]["line"] for record in whole if record["error"]) == [2, 4, 5, 6]

    results.write_bytes(results.read_bytes()[:-700])
    kept = results.read_bytes().rpartition(b"\n")[0]
    tokenmill("batch", exported(), requests, "-o", results, check=True)
    assert results.read_bytes().startswith(kept)
    assert sorted(record["id"] for record in records(results)) == sorted(record["id"] for record in whole)

    before = requests.read_bytes()
    assert tokenmill("batch", exported(), requests, "-o", requests).returncode == 1
    assert requests.read_bytes() == before
