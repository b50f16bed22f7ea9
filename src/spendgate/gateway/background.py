"""A run's gateway, on its own thread. It loads while the child starts; early calls wait in the socket's backlog."""

import socket
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from spendgate.gate.budget import Budget
from spendgate.providers.upstreams import Upstreams

if TYPE_CHECKING:
    import ssl

    from spendgate.gateway.proxy.handover import ModelConnection
    from spendgate.gateway.proxy.intercept import Interceptor
    from spendgate.gateway.proxy.traffic import Traffic
    from spendgate.metering.meter import Meter


class BackgroundGateway:
    def __init__(self, budget: Budget, upstreams: Upstreams, meter: "Meter", token: str) -> None:
        self.own_logins: set[str] = set()
        self._budget = budget
        self._upstreams = upstreams
        self._meter = meter
        self._token = token
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._stop_reader, self._stop_writer = socket.socketpair()
        self._grace_s: float | None = None
        self._thread = threading.Thread(target=self._main, name="spendgate-gateway", daemon=True)
        self._on_failure: Callable[[], None] = lambda: None
        self._interceptor: Interceptor | None = None
        self._loaded = threading.Event()

    def start(self, on_failure: Callable[[], None]) -> None:
        self._on_failure = on_failure
        self._thread.start()
        # OpenSSL reads the root certificates without holding the interpreter, so that can go on meanwhile.
        threading.Thread(target=lambda: self._upstreams.egress.ssl_context, name="spendgate-roots").start()

    def intercept(self, connection: "ModelConnection", context: "ssl.SSLContext | None", traffic: "Traffic") -> None:
        """From another thread: takes over a connection to a model host, once the gateway has loaded."""
        self._loaded.wait()
        if not (self._interceptor and self._interceptor.take(connection, context, traffic)):
            connection.client.close()

    def stop(self, grace_s: float) -> None:
        """Returns once every call has settled or, after the grace, been charged in full."""
        self._grace_s = grace_s
        self._stop_writer.close()
        if self._thread.ident:
            self._thread.join()
        self._loaded.set()
        self._listener.close()
        self._stop_reader.close()

    def _main(self) -> None:
        try:
            from spendgate.gateway.loop import run_loop

            if self._grace_s is None:
                run_loop(self._serve())
        except BaseException:
            self._on_failure()
            raise

    async def _serve(self) -> None:
        import asyncio

        from spendgate.gateway.loop import warm_up
        from spendgate.gateway.proxy.intercept import Interceptor
        from spendgate.gateway.server import Gateway, only_token

        kind = Gateway
        if self._upstreams.server:
            from spendgate.gateway.remote import RemoteGateway

            kind = RemoteGateway
        gateway = kind(self._upstreams, self._meter, only_token(self._token, self._budget))
        self.own_logins = gateway.own_logins
        if self._grace_s is None:
            warm_up(self._meter)
        await gateway.start(self._listener)
        self._interceptor = Interceptor(gateway, self._token)
        self._loaded.set()
        self._stop_reader.setblocking(False)
        await asyncio.get_running_loop().sock_recv(self._stop_reader, 1)
        await self._interceptor.stop()
        await gateway.stop(self._grace_s or 0)
