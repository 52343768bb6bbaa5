"""Starts a replica of the operator. Each serves the webhook, and the one that leads does the rest.

kopf keeps the watches, and its handlers only pass on what has changed. They are event handlers because kopf's
other kinds write finalizers or annotations, and a cache must be deletable with the operator gone.
"""

import asyncio
import itertools
import logging
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, cast

import kopf
from aiohttp import web
from prometheus_client import REGISTRY, generate_latest

from kvcairn_operator.controller.engine_pods import EnginePods
from kvcairn_operator.controller.metrics import OperatorCollector
from kvcairn_operator.controller.reconcile import Reconciler
from kvcairn_operator.controller.resync import Resync, repeat
from kvcairn_operator.controller.zones import Zones
from kvcairn_operator.kube.api import Api
from kvcairn_operator.kube.catalog import Catalog, cache_key
from kvcairn_operator.kube.leader import Election
from kvcairn_operator.kube.queue import Queue
from kvcairn_operator.kube.replicas import Replicas
from kvcairn_operator.resources.names import GROUP, VERSION
from kvcairn_operator.resources.settings import Settings
from kvcairn_operator.webhook.certificate import WebhookCertificate
from kvcairn_operator.webhook.server import CONFINED_PATH, PATH, Webhook

log = logging.getLogger("kvcairn.operator")

_RENEWALS = 10  # In a Lease's duration.
_LAST_WRITES_SECONDS = 2.0


def _handlers(catalog: Catalog, queue: Queue, is_leading: Callable[[], bool]) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)

    @kopf.on.event(GROUP, VERSION, "cacheclusters", registry=registry)
    @kopf.on.event(GROUP, VERSION, "cachetenants", registry=registry)
    async def changed(event: Any, **_: Any) -> None:
        resource = event["object"]
        catalog.note(resource, exists=event["type"] != "DELETED")
        seen = resource.get("status", {}).get("observedGeneration")
        # Not for the status that the last pass wrote.
        if is_leading() and (event["type"] != "MODIFIED" or seen != resource["metadata"]["generation"]):
            queue.add(cache_key(resource))

    return registry


def _kopf_settings(settings: Settings) -> kopf.OperatorSettings:
    chosen = kopf.OperatorSettings()
    chosen.posting.enabled = False
    chosen.scanning.disabled = True  # It would need rights over namespaces and CRDs.
    # By default a watch that has gone mute is kept.
    chosen.watching.server_timeout = settings.watch_seconds
    chosen.watching.client_timeout = settings.watch_seconds + settings.request_seconds
    chosen.networking.request_timeout = chosen.networking.connect_timeout = settings.request_seconds
    # By default it gives up after a minute of errors in any one namespace, and ends the process.
    chosen.networking.error_backoffs = itertools.repeat(settings.retry_seconds)
    return chosen


def _watch(settings: Settings, catalog: Catalog, handlers: kopf.OperatorRegistry) -> None:
    catalog.listed.wait()  # kopf looks for the CRDs only once, and they may still be on their way.
    kopf.run(
        registry=handlers,
        settings=_kopf_settings(settings),
        standalone=True,
        identity=cast(Any, "kvcairn-operator"),  # kopf's own needs a user name, which an assigned uid lacks.
        clusterwide=not settings.namespaces,
        namespaces=settings.namespaces,
    )


async def _listen(routes: list[web.RouteDef], host: str, port: int, **options: Any) -> web.AppRunner:
    application = web.Application(client_max_size=8 << 20)
    application.add_routes(routes)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=2)
    await runner.setup()
    # asyncio would take `::` for IPv6 alone.
    await web.TCPSite(runner, None if host == "::" else host, port, **options).start()
    return runner


class Operator:
    """One replica of the operator: its HTTP servers, and its work as the leader."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        own = Api(settings.lease_seconds / 4)  # A renewal that hangs leaves time for another.
        self._replicas, self._certificate = Replicas(own, settings), WebhookCertificate(own, settings)
        self._election = Election(own, settings, self._replicas.may_lead)
        self._api = api = Api(settings.request_seconds, self._election.is_leading)
        self._catalog, reconciler = Catalog(api, settings), Reconciler(api, settings)
        self._queue = Queue(reconciler.reconcile)
        self._resync = Resync(api, settings, self._catalog, reconciler, self._queue)
        self._pods = EnginePods(api, settings, reconciler)
        self._stopping = asyncio.Event()
        REGISTRY.register(OperatorCollector(self._queue, reconciler, self._pods, self._election.is_leading))

    async def _alive(self, _: web.Request) -> web.Response:
        why = self._resync.why_stuck()
        return web.Response(status=503 if why else 200, text=why or "ok")

    async def _ready(self, _: web.Request) -> web.Response:
        if self._stopping.is_set():
            return web.Response(status=503, text="it is stopping")
        if self._settings.webhook and not self._certificate.trusted:
            return web.Response(status=503, text="the webhook has no certificate yet")
        if not self._catalog.listed.is_set():
            return web.Response(status=503, text="the caches have not been listed yet")
        return web.Response(text="ok")

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(
            text=generate_latest().decode(), headers={"Content-Type": "text/plain; version=0.0.4"}
        )

    async def _serve(self) -> list[web.AppRunner]:
        settings = self._settings
        pages = {"/healthz": self._alive, "/readyz": self._ready, "/metrics": self._metrics}
        runners = [
            await _listen([web.get(*page) for page in pages.items()], settings.host, settings.http_port)
        ]
        if settings.webhook:
            repeat(self._certificate.keep_certificate, settings.retry_seconds)
            review = Webhook(settings, self._catalog.get).review
            routes = [web.post(PATH, review), web.post(CONFINED_PATH, review)]
            context = self._certificate.context
            runners.append(await _listen(routes, settings.host, settings.webhook_port, ssl_context=context))
        return runners

    def _lead(self) -> None:
        settings = self._settings
        repeat(self._resync.queue_caches, settings.resync_seconds)
        repeat(self._pods.check_engine_pods, settings.resync_seconds)
        repeat(Zones(self._api, settings, self._catalog).annotate_zones, settings.resync_seconds)
        if settings.webhook:
            repeat(Replicas(self._api, settings).keep_webhook_groups, settings.lease_seconds / _RENEWALS)

    async def run(self) -> int:
        """Run until it is stopped or loses the lead. Returns the exit status."""
        settings, election, catalog = self._settings, self._election, self._catalog
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        self._queue.start(settings.workers)
        runners = await self._serve()
        repeat(catalog.list_caches, settings.resync_seconds)
        repeat(election.campaign, settings.lease_seconds / _RENEWALS)
        # In a thread, kopf leaves the signals to us, and a burst of events does not hold up the webhook.
        handlers = _handlers(catalog, self._queue, election.is_leading)
        watches = threading.Thread(target=_watch, args=(settings, catalog, handlers), daemon=True)
        watches.start()

        has_started = False
        while not self._stopping.is_set():
            if election.won and not election.is_leading():
                log.error("this replica has lost the Lease, and ends to start again as a follower")
                return 1
            if not watches.is_alive():
                log.error("the watches have ended")
                return 1
            if election.won and catalog.listed.is_set() and not has_started:
                self._lead()
                has_started = True
            await asyncio.sleep(0.1)

        election.resign()
        if await asyncio.to_thread(self._api.wait_for_writes, _LAST_WRITES_SECONDS):
            await asyncio.to_thread(election.release)
        await asyncio.sleep(settings.linger_seconds)
        await asyncio.gather(*(runner.cleanup() for runner in runners))
        return 0


if __name__ == "__main__":
    given = Settings.model_validate_json(os.environ["KVCAIRN_OPERATOR"])
    level = logging.getLevelNamesMapping()[given.log_level.upper()]
    # Not `debug` for libraries, which would then log the Secrets that they carry.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=max(level, logging.INFO))
    log.setLevel(level)
    logging.getLogger("kopf.objects").setLevel(max(level, logging.WARNING))  # It would log every event.
    logging.getLogger("kopf._core.reactor.running").setLevel(logging.ERROR)  # That it gets no signals.
    os._exit(asyncio.run(Operator(given).run()))  # An ordinary exit would wait for workers' calls to nodes.
