import json
from concurrent.futures import Future
from contextlib import closing
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.server import tokenmill
from tokenmill.batch_files.lines import read_lines
from tokenmill.batch_files.run import BatchRun
from tokenmill.errors import GenerationError, OverloadedError, TokenmillError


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
    st.sampled_from(["\n", "\r", "\r\n", "\r\n \r\n"]),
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


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[", "one whole request on each line"),
        ('{"custom_id": "a",}', "at character"),
        (line("a").replace("POST", "POST "), "the method 'POST '"),
        ("9" * 5000, "thousands of digits"),
    ],
)
def test_a_bad_lines_problem_names_the_cause(text, words):
    (found,) = read_lines(text.encode(), "m")
    assert words in found.problem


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
    result = tokenmill("batch", exported(), requests, "-o", results)
    assert (result.returncode, "5 answered, 4 failed" in result.stderr) == (1, True)
    whole = records(results)
    assert sorted(record["error"]["line"] for record in whole if record["error"]) == [2, 4, 5, 6]

    results.write_bytes(results.read_bytes()[:-700])
    kept = [text for text in results.read_text().split("\n")[:-1] if not json.loads(text)["error"]]
    assert tokenmill("batch", exported(), requests, "-o", results).returncode == 1
    assert results.read_text().splitlines()[: len(kept)] == kept
    assert sorted(record["id"] for record in records(results)) == sorted(record["id"] for record in whole)

    requests.write_text("\n".join(map(line, "adefg")))
    tokenmill("batch", exported(), requests, "-o", results, check=True)
    assert sorted(record["custom_id"] for record in records(results)) == list("adefg")


class Echo:
    """Stands in for the model: answers with the prompt, or fails with the error given for it."""

    def __init__(self, **errors):
        self.errors, self.asked = errors, []

    def submit(self, url, body):
        self.asked.append(prompt := body["messages"][0]["content"])
        future = Future()
        future.set_exception(self.errors[prompt]) if prompt in self.errors else future.set_result(prompt)
        return future


def open_run(folder, texts, output="out"):
    (folder / "in").write_text("\n".join(texts))
    return closing(BatchRun(folder / "in", folder / output, "m"))


def answer(folder, texts, model, stop_after=None):
    with open_run(folder, texts) as run:
        list(islice(run.answer(model, at_once=1), stop_after))
    return records(folder / "out")


def test_a_second_run_on_one_output_is_refused_by_any_path(tmp_path):
    texts = [line("a", "one"), line("b", "two")]
    answer(tmp_path, texts, Echo(one=GenerationError()), stop_after=1)
    (tmp_path / "out").chmod(0o600)
    (tmp_path / "link").symlink_to("out")
    with open_run(tmp_path, texts, "link") as first:
        result = tokenmill("batch", "m", tmp_path / "in", "-o", tmp_path / "out")
        assert (result.returncode, "Another run" in result.stderr) == (1, True)
        for _ in first.answer(Echo(), at_once=1):  # By now the file has been rewritten without its error.
            for name in ("out", "link"):
                with pytest.raises(TokenmillError, match="Another run"):
                    open_run(tmp_path, texts, name)
    assert [record["custom_id"] for record in answer(tmp_path, texts, Echo())] == ["a", "b"]
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "link", "out"]


def test_a_rerun_retries_only_what_failed(tmp_path):
    texts = [line(prompt, prompt) for prompt in "abcd"]
    failing = Echo(a=GenerationError("The engine failed."), c=OverloadedError("Full."), d=MemoryError())
    errors = [record["error"] for record in answer(tmp_path, texts, failing) if record["error"]]
    assert [error["code"] for error in errors] == ["server_error"] * 3
    found = answer(tmp_path, texts, model := Echo())
    assert (model.asked, [record["response"]["body"] for record in found]) == (list("acd"), list("bacd"))


def test_a_custom_id_stays_with_the_line_that_was_answered(tmp_path):
    answer(tmp_path, [line("a", "first")], Echo())
    result, repeat = answer(tmp_path, [line("a", "added above"), line("a", "first")], Echo())
    assert (result["response"]["body"], repeat["custom_id"]) == ("first", None)
    assert repeat["error"]["message"] == "Line 1: It has the same custom_id as line 2: 'a'."


LINES = st.builds(line, st.sampled_from("abc"), st.sampled_from("xyz")) | st.sampled_from(
    ['{"custom_id": "a"}', "{broken"]
)


@given(st.data())
def test_resumed_runs_end_with_one_record_for_each_line_and_custom_id(tmp_path_factory, data):
    folder, texts = tmp_path_factory.mktemp("batch"), []
    for _ in range(3):
        texts = data.draw(st.permutations(texts + data.draw(st.lists(LINES, max_size=3))))
        answer(folder, texts, Echo(x=GenerationError()), stop_after=data.draw(st.integers(1, 6)))
        written = (folder / "out").read_bytes()
        (folder / "out").write_bytes(written[: data.draw(st.integers(0, len(written)))])
    found = answer(folder, texts, Echo())
    assert len({record["id"] for record in found}) == len(found) == len(texts)
    named = [record["custom_id"] for record in found if record["custom_id"]]
    assert sorted(named) == sorted({json.loads(text)["custom_id"] for text in texts if text != "{broken"})


@pytest.mark.parametrize(
    "content",
    [
        "My notes",
        line("a") + "\n",
        '{"id": "batch_req_1", "custom_id": "a", "response": {}, "error": null}\n',
        '{"id": "batch_req_1", "custom_id": "a", "response": null, "error": {"code": "batch_expired"}}\n',
    ],
)
def test_a_file_of_other_contents_is_left_alone(tmp_path, content):
    (tmp_path / "out").write_text(content)
    with pytest.raises(TokenmillError, match=r"Line 1 of .* is not a result"):
        open_run(tmp_path, [line("a")])
    assert (tmp_path / "out").read_text() == content
