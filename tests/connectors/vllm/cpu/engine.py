"""In vLLM's environment: an engine with its scheduler and worker in this process, for a test to see."""

import contextlib
import os
import shutil
import time
import uuid
from collections import Counter
from unittest import mock

import msgspec
import vllm
import zmq
from PIL import Image
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.lora.request import LoRARequest
from vllm.renderers import online_renderer
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

_METRIC = "vllm:kvcairn_"


def _reply(output):
    return {
        "tokens": list(output.outputs[0].token_ids),
        "logprobs": [next(iter(step.values())).logprob for step in output.outputs[0].logprobs],
        "cached": output.num_cached_tokens,
        "handed_over": output.kv_transfer_params,
    }


@contextlib.contextmanager
def _patient():
    """On a busy machine a lookup or a load may take longer than the engine would wait."""
    with (
        mock.patch("kvcairn_connectors.waiting.WaitBudget.wait_for", lambda _, answer: answer.result()),
        mock.patch("kvcairn_connectors.vllm.worker.IDLE_SECONDS", 600),
    ):
        yield


class Engine:
    def __init__(self, model, version=None, kernel_block=None, before="", **options):
        exec(before)  # Changes vLLM, as another release might.
        if kernel_block:
            CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_: [kernel_block])
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        if version:
            vllm.__version__ = version
            vars(online_renderer).setdefault("_OFFLOAD_ONLY_CONNECTORS", frozenset())  # 0.35 lacks it.
        self._llm = vllm.LLM(model, **options)
        self._engine = self._llm.llm_engine
        self._core = self._engine.engine_core.engine_core
        self._scheduler = self._core.scheduler
        self._worker = has_kv_transfer_group() and get_kv_transfer_group()._worker
        step = self._core.step_fn

        def step_as_a_server_does():
            outputs, executed = step()
            time.sleep(0 if executed else 0.001)
            return outputs, executed

        self._core.step_fn = step_as_a_server_does

    def _settings(self, count, **sampling):
        greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "detokenize": False}
        return vllm.SamplingParams(max_tokens=count, **greedy | sampling)

    def _add(self, prompt, count, **sampling):
        settings = self._settings(count, **sampling)
        return self._engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": prompt}, settings)

    def generate(
        self, prompts, count, lora=None, salt=None, colour=None, settle=True, extras=None, **sampling
    ):
        extras = (extras or {}) | ({"cache_salt": salt} if salt else {})
        extras |= {"multi_modal_data": {"image": Image.new("RGB", (32, 32), colour)}} if colour else {}
        outputs = self._llm.generate(
            [{"prompt_token_ids": prompt, **extras} for prompt in prompts],
            self._settings(count, **sampling),
            use_tqdm=False,
            lora_request=lora and LoRARequest(*lora),
        )
        if settle:
            self.settle()
        return list(map(_reply, outputs))

    def generate_while_raising(self, target, error, *arguments):
        """A save for which the node is left waiting is given up at once."""
        no_wait = -self._scheduler.connector._scheduler.saves._seconds * target.endswith("Buffers.store")
        with (
            mock.patch(target, side_effect=error),
            mock.patch("kvcairn_connectors.vllm.scheduler.saves._DISK_SECONDS", no_wait),
        ):
            return self.generate(*arguments)

    def generate_with_hints(self, prompt, count, session, actions, **sampling):
        """`actions` are the types and payloads of its `kv_hints`."""
        hints = [
            KvHintAction(str(number), kind, "1.0", payload) for number, (kind, payload) in enumerate(actions)
        ]
        request = uuid.uuid4().hex, {"prompt_token_ids": prompt}, self._settings(count, **sampling)
        self._engine.add_request(*request, session_id=session, kv_hints=KvHintsEnvelope("0.1", "m", hints))
        return self.finish()[0]

    def look_up(self, prompt, count):
        """Leaves a request between its lookup and its blocks."""
        name = self._add(prompt, count)
        while (
            self._scheduler.connector.get_num_new_matched_tokens(self._scheduler.requests[name], 0)[0] is None
        ):
            time.sleep(0.001)
        return name

    def start(self, prompt, count):
        """Returns the steps until its first token."""
        name = self._add(prompt, count)
        request, steps = self._scheduler.requests[name], 0
        with _patient():
            while not request.num_output_tokens:
                self._engine.step()
                steps += 1
        return steps

    def arrive_beside_others(self, prompt, count):
        """Returns this request's status when those that were running have ended."""
        running = list(self._scheduler.running)
        name = self._add(prompt, count)
        request = self._scheduler.requests[name]
        while not all(other.is_finished() for other in running):
            self._engine.step()
        return request.status.name

    def prepares_a_save_in_its_first_step(self, prompt, **sampling):
        self._add(prompt, 1, **sampling)
        self._engine.step()
        (run,) = self._scheduler.connector._scheduler.saves._runs
        is_prepared = bool(run.saves[0].write)
        self.finish()
        return is_prepared

    def abort(self, name):
        self._core.abort_requests([name])
        self._engine.abort_request([name], internal=True)

    def finish(self):
        outputs = []
        while self._engine.has_unfinished_requests():
            outputs += self._engine.step()
        self.settle()
        return [_reply(output) for output in outputs if output.finished]

    def generate_with_zeroed_loads(self, *arguments):
        """The control: the state is lost, or where there is none, the KV."""
        finished_loads, declared = self._worker.finished_loads, list(self._worker._declared.values())
        lost = [(layer, buffer) for layer, buffer in declared if buffer.form == "state"] or declared

        def zeroed():
            ended, failed = finished_loads()
            for request in ended:
                for layer, buffer in lost:
                    buffer.tensor[self._scheduler.kv_cache_manager.get_block_ids(request)[layer.table]] = 0
            return ended, failed

        with mock.patch.object(self._worker, "finished_loads", zeroed):
            return self.generate(*arguments)

    def generate_with_drafts(self, prompt, reply, wrong, count, **sampling):
        """The MTP head runs, but its drafts are replaced with `reply`, except at the places in `wrong`."""
        runner = self._core.model_executor.driver_worker.worker.model_runner
        propose, right = runner.speculator.propose, prompt + [t ^ (at in wrong) for at, t in enumerate(reply)]

        def from_the_reply(batch, *arguments, **options):
            drafts = propose(batch, *arguments, **options)
            known = int(runner.req_states.total_len.gpu[batch.idx_mapping[0]])
            return drafts.new_tensor([[*right, *[0] * 9][known : known + drafts.shape[1]]])

        with mock.patch.object(runner.speculator, "propose", from_the_reply):
            return self.generate([prompt], count, **sampling)

    def generate_without_rollback(self, *arguments):
        with mock.patch.object(self._worker, "_roll_back"):
            return self.generate_with_drafts(*arguments)

    def drafts(self):
        values = {metric.name: getattr(metric, "value", 0) for metric in self._llm.get_metrics()}
        accepted = values["vllm:spec_decode_num_accepted_tokens"]
        return accepted, values["vllm:spec_decode_num_draft_tokens"] - accepted

    def abort_when(self, status, prompt, replied=0):
        name = self._engine.add_request("aborted", {"prompt_token_ids": prompt}, self._settings(100))
        (request,) = self._scheduler.requests.values()
        if status == "WAITING":  # With its lookup under way.
            self._scheduler.connector.get_num_new_matched_tokens(request, 0)
        while request.status.name != status or request.num_output_tokens < replied:
            self._engine.step()
        self._engine.abort_request([name], internal=True)
        self.settle()

    def settle(self):
        """Step until the saves are done, as a server does. Then nothing may be held."""
        while self._scheduler.has_requests() or self._core.batch_queue:
            self._engine.step()
        pool = self._scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == len(pool.blocks) - 1
        if ours := self._scheduler.connector and self._scheduler.connector._scheduler:
            assert not (ours._followed or ours._prefilling or ours._loads._lookups or ours._loads._loads)
            assert not ours._outcomes._prefills

    def forget(self, **options):
        """Empty vLLM's own cache, and spoil its memory, so no byte left there passes for a loaded one."""
        assert self._llm.reset_prefix_cache(**options)
        for _, buffer in self._worker._declared.values():
            buffer.tensor.fill_(7)

    def reload_weights(self, path):
        self._llm.collective_rpc("reload_weights", kwargs={"weights_path": path})

    def call_workers(self, name):
        self._llm.collective_rpc(name)

    def sleep_and_wake(self, level=1, **options):
        with mock.patch.object(self._core.model_executor, "sleep"):  # A CPU has no memory to give up.
            self._core.sleep(level, **options)
        self._core.wake_up()

    def add_adapter(self, lora):
        assert self._engine.add_lora(LoRARequest(*lora))

    def rewrite_adapter_after_the_lookup(self, prompt, lora, other):
        """The worker has yet to read it."""
        request = {"prompt_token_ids": prompt}
        name = self._engine.add_request("late", request, self._settings(8), lora_request=LoRARequest(*lora))
        while (
            self._scheduler.connector.get_num_new_matched_tokens(self._scheduler.requests[name], 0)[0] is None
        ):
            time.sleep(0.001)
        shutil.copytree(other, lora[2], dirs_exist_ok=True)
        return self.finish()[0]

    def accepts(self):
        """Embeddings in the place of an image; and token ids in the place of a chat's messages."""
        media = self._engine.model_config.multimodal_config
        takes_ids = getattr(online_renderer, "_has_prompt_token_id_reuse_connector", lambda _: False)
        return media.enable_mm_embeds, takes_ids(self._engine.renderer)

    def space_settings(self):
        return dict(self._scheduler.connector._scheduler.spaces.base.result().settings)

    def replace_adapter_while_generating(self, prompt, lora, path):
        self._engine.add_request(
            "old", {"prompt_token_ids": prompt}, self._settings(8), lora_request=LoRARequest(*lora)
        )
        (request,) = self._scheduler.requests.values()
        while not request.num_output_tokens:
            self._engine.step()
        self._engine.add_lora(LoRARequest(*lora[:2], path, load_inplace=True))
        self.settle()
        return list(request.all_token_ids)

    def believe(self, seconds_for_each_byte):
        for _ in range(8):
            self._scheduler.connector._scheduler._loads.costs.note_load(1, seconds_for_each_byte)

    def counts(self):
        ours = [metric for metric in self._llm.get_metrics() if metric.name.startswith(_METRIC)]
        labels = [[m.labels[name] for name in ("gate", "reason", "result") if name in m.labels] for m in ours]
        return Counter(
            {
                ":".join([m.name.removeprefix(_METRIC), *own]): m.value
                for m, own in zip(ours, labels, strict=True)
            }
        )

    def summary(self, *reports):
        build = self._scheduler.connector.build_kv_connector_stats
        total = build()
        assert total.is_empty()
        for report in reports:
            total = total.aggregate(build(build(report).to_dict()))
        summary = total.reduce()
        total.reset()
        assert total.is_empty()
        return summary

    def published(self):
        """All KV events so far, from the replay socket, as a router decodes them."""
        events = []
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.connect(self._scheduler.kv_events_config.replay_endpoint)
            socket.send_multipart([b"", bytes(8)])
            while batch := socket.recv_multipart()[-1]:
                events += msgspec.msgpack.decode(batch)[1]
        return events

    def kernel_blocks(self):
        return {buffer.block for _, buffer in self._worker._declared.values() if buffer.form != "state"}

    def block(self):
        return self._scheduler.block_size


class Training:
    """A worker extension, as trainers have."""

    def train(self):
        for parameter in self.model_runner.model.parameters():
            parameter.data.mul_(1.1)
