GATEWAY = "http://127.0.0.1:9"
TOKEN = "sg-token-of-this-run"
KEY = "made-up-provider-key"

REPORTER = """
import json, os, sys
print(json.dumps({"arguments": sys.argv[1:], "env": dict(os.environ)}))
"""


def script(*command):
    """A command line that starts this one from a shell."""
    return ["sh", "-c", '"$@"; true', "script", *map(str, command)]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path
