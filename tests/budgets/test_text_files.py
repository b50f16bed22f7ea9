"""The one reader of `config.toml`, `--env-file` and `harness.yaml`."""

import pytest


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "cannot read settings: No such file or directory; "),
        (b"#" * 2_000_000, "settings: it is larger than "),
        (b"# a-secret\n# caf\xe9\n", "settings:2 is not UTF-8 text; "),
        ("# a-secret\n".encode("utf-16-le"), "settings holds NUL bytes"),
    ],
    ids=["missing", "large", "Latin-1", "UTF-16"],
)
@pytest.mark.parametrize(
    ("command", "env"),
    [(["providers"], {"SPENDGATE_CONFIG": "settings"}), (["serve", "--env-file", "settings"], {})],
    ids=["config.toml", "--env-file"],
)
def test_an_unusable_file_is_named_with_the_cause(spendgate, tmp_path, command, env, content, said):
    if content:
        (tmp_path / "settings").write_bytes(content)
    result = spendgate(*command, env=env)
    assert (result.returncode, said in result.stderr, "a-secret" in result.stderr) == (2, True, False), result.stderr
