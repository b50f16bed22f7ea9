"""`python -m spendgate.testing [REPLY]` serves the fake provider until it is ended, and then prints its bill."""

import argparse
import signal

import msgspec

from spendgate.testing import FakeProvider, Reply


def main() -> None:
    parser = argparse.ArgumentParser("python -m spendgate.testing", description="Serve the fake provider on loopback.")
    parser.add_argument("reply", nargs="?", default="{}", help="""the fields of a Reply, as in '{"tokens": 500}'""")
    try:
        fields = msgspec.json.decode(parser.parse_args().reply, type=dict)
        reply = msgspec.convert(fields, Reply)
    except msgspec.DecodeError as error:
        parser.error(f"the reply is not valid: {error}")
    endings = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, endings)
    with FakeProvider(reply, record=False) as provider:
        print("export", *(f"{name}={value}" for name, value in provider.env.items()), flush=True)
        signal.sigwait(endings)
    print(f"bill: ${provider.bill:f}")


if __name__ == "__main__":
    main()
