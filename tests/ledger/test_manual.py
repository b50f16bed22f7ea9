import re
import shlex
from pathlib import Path

MANUAL = (Path(__file__).parents[2] / "docs" / "ledgers.md").read_text()


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", MANUAL)


def test_the_manuals_transcript_is_what_the_commands_print(spendgate, session):
    (transcript,) = blocks("console")
    for exchange in transcript.split("$ spendgate ")[1:]:
        command, _, output = exchange.partition("\n")
        assert spendgate(*shlex.split(command)).stdout == output


def test_the_manuals_python_prints_what_it_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (code,) = blocks("python")
    exec(code)
    assert capsys.readouterr().out == code.rpartition("# ")[2]
