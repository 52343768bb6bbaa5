"""Starts the operator. kopf keeps the watches, and its handlers only put a cache in the queue.

They are event handlers because kopf's other kinds write finalizers or annotations, and a cache must be
deletable with the operator gone.
"""

import asyncio
import itertools
import logging
import os
from typing import Any, cast

import kopf
from aiohttp import web
from prometheus_client import REGISTRY, generate_latest

from kvcairn_operator.api import Api
from kvcairn_operator.engine_pods import EnginePods
from kvcairn_operator.metrics import OperatorCollector
from kvcairn_operator.names import GROUP, VERSION, Key
from kvcairn_operator.queue import Queue
from kvcairn_operator.reconcile import Reconciler
from kvcairn_operator.resync import Resync, repeat
from kvcairn_operator.settings import Settings
from kvcairn_operator.webhook import CONFINED_PATH, PATH, Webhook
from kvcairn_operator.webhook_certificate import WebhookCertificate


def _handlers(queue: Queue) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)

    def needs_a_pass(event: Any) -> bool:
        """Not for the status that the last pass wrote."""
        resource = event["object"]
        seen = resource.get("status", {}).get("observedGeneration")
        return bool(event["type"] != "MODIFIED" or seen != resource["metadata"]["generation"])

    @kopf.on.event(GROUP, VERSION, "cacheclusters", registry=registry)
    async def cache_changed(event: Any, namespace: Any, name: Any, **_: Any) -> None:
        if needs_a_pass(event):
            queue.add(Key(namespace, name))

    @kopf.on.event(GROUP, VERSION, "cachetenants", registry=registry)
    async def tenant_changed(event: Any, namespace: Any, spec: Any, **_: Any) -> None:
        if needs_a_pass(event):
            queue.add(Key(namespace, spec["cache"]))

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


async def _listen(routes: list[web.RouteDef], host: str, port: int, **options: Any) -> None:
    application = web.Application(client_max_size=8 << 20)
    application.add_routes(routes)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, host, port, **options).start()


async def run(settings: Settings) -> None:
    api = Api(settings.request_seconds)
    reconciler = Reconciler(api, settings)
    queue = Queue(reconciler.reconcile, settings.workers)
    resync, certificate = Resync(api, settings, reconciler, queue), WebhookCertificate(api, settings)
    engine_pods = EnginePods(api, settings, reconciler)
    REGISTRY.register(OperatorCollector(queue, reconciler, engine_pods))

    async def alive(_: web.Request) -> web.Response:
        why = resync.why_stuck()
        return web.Response(status=503 if why else 200, text=why or "ok")

    async def ready(_: web.Request) -> web.Response:
        if settings.webhook and not certificate.trusted:
            return web.Response(status=503, text="the webhook has no certificate yet")
        if not resync.listed.is_set():
            return web.Response(status=503, text="the caches have not been listed yet")
        return web.Response(text="ok")

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(
            text=generate_latest().decode(), headers={"Content-Type": "text/plain; version=0.0.4"}
        )

    routes = [web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", metrics)]
    await _listen(routes, settings.host, settings.http_port)
    if settings.webhook:
        repeat(certificate.keep_certificate, settings.resync_seconds)
        review = Webhook(settings.images, reconciler.caches).review
        await _listen(
            [web.post(PATH, review), web.post(CONFINED_PATH, review)],
            settings.host,
            settings.webhook_port,
            ssl_context=certificate.context,
        )
    repeat(resync.list_caches, settings.resync_seconds)
    repeat(engine_pods.check_engine_pods, settings.resync_seconds)
    while not await asyncio.to_thread(resync.listed.wait, 1):
        pass  # kopf looks for the CRDs only once, and they may still be on their way.
    await kopf.operator(
        registry=_handlers(queue),
        settings=_kopf_settings(settings),
        standalone=True,
        identity=cast(Any, "kvcairn-operator"),  # kopf's own needs a user name, which an assigned uid lacks.
        clusterwide=not settings.namespaces,
        namespaces=settings.namespaces,
    )


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)  # It would log every event.
    asyncio.run(run(Settings.model_validate_json(os.environ["KVCAIRN_OPERATOR"])))
