"""A spec with everything that it names imported and checked."""

from collections.abc import Callable, Mapping
from typing import Any

from spendgate.budgets.amounts import Limits
from spendgate.errors import SpecError
from spendgate.harness.hooks.middleware import check_reach, install
from spendgate.harness.hooks.plugins import PluginPart, Registry
from spendgate.harness.models import scripted
from spendgate.harness.models.base import Backend, no_price
from spendgate.harness.models.plugin import PluginBackend
from spendgate.harness.spec import schema
from spendgate.harness.spec.effective import EffectiveSpec
from spendgate.harness.spec.imports import import_object
from spendgate.harness.tasks.outputs import TaskType, compile_rules
from spendgate.harness.tasks.prompts import PromptTemplate, find_prompt
from spendgate.harness.tasks.task import Task
from spendgate.harness.tasks.tools import load_tools
from spendgate.metering.meter import Meter
from spendgate.metering.pricing.book import PriceBook

_PROVIDERS = ("scripted", "openai.chat", "anthropic.messages")


class App:
    def __init__(self, spec: EffectiveSpec, handlers: Mapping[str, Callable[..., Any]], direct: PluginPart) -> None:
        self.effective, self.spec, self._root = spec, spec.spec, spec.root
        self.registry = Registry(spec.stack.roots)
        self.chains = install(spec, self.registry)
        self.rules = compile_rules(spec)
        self.rule_variables = {name for rule in self.rules for name in rule.condition.reads}
        self.meter = Meter(PriceBook(spec.prices))
        self.backend = self._backend()
        models = self.spec.models
        # `model` is a setting of `anthropic.messages`, which an overlay for `scripted` may leave in place.
        own = (models.model_extra or {}).get("model") if models.provider in _PROVIDERS else None
        self.default_alias = models.default or (own if isinstance(own, str) else None)
        self.tools = load_tools(spec, handlers)
        self.on_approval = self._approval_handler()
        self.tasks: dict[str | None, Task] = {name: self._task(name, direct) for name in self.spec.tasks}
        self.tasks[None] = Task(None, schema.TaskSpec(), self.tools, tuple(t.definition for t in self.tools.values()))

    def model_for(self, alias: str | None) -> str | None:
        return self.spec.models.aliases.get(alias, alias) if alias else None

    def _backend(self) -> Backend | None:
        models, at = self.spec.models, ("models",)
        if models.provider is None:
            schema.check(schema.Strict, models.model_extra, self._root, at)
            return None
        if models.provider == "scripted":
            script = schema.check(scripted.ScriptedSettings, self._script_settings(), self._root, at)
            return scripted.Scripted(script, self.meter)
        if models.provider == "openai.chat":
            from spendgate.harness.models import openai  # Imported here, as only these need the HTTP client.

            return openai.OpenAIChat(
                schema.check(openai.OpenAIChatSettings, models.model_extra, self._root, at), self.meter
            )
        if models.provider == "anthropic.messages":
            from spendgate.harness.models import anthropic

            settings = schema.check(anthropic.AnthropicSettings, models.model_extra, self._root, at)
            return anthropic.AnthropicMessages(settings, self.meter)
        declared = self.registry.find("provider", models.provider, self._root, (*at, "provider"), _PROVIDERS)
        return PluginBackend(self.meter, declared.build(models, self._root, at).generate)

    def _script_settings(self) -> dict[str, Any]:
        """The keys for `scripted`, without those that an earlier layer set for the provider that it replaces."""
        nodes, layers = self._root.value["models"].value, [root.layer for root in self.effective.stack.roots]
        replaced = layers[: layers.index(nodes["provider"].layer)]
        return {
            key: value
            for key, value in (self.spec.models.model_extra or {}).items()
            if key in scripted.ScriptedSettings.model_fields or nodes[key].layer not in replaced
        }

    def _approval_handler(self) -> Any:
        approvals = self.spec.approvals
        if approvals.use != "callback":
            return None
        return import_object(approvals.handler or "", self._root, ("approvals", "handler"))

    def _task(self, name: str, direct: PluginPart) -> Task:
        task, root, at = self.spec.tasks[name], self._root, ("tasks", name)
        for field, names in ((("tools",), task.tools), (("approvals", "tools"), task.approvals.tools)):
            if missing := [tool for tool in names if tool not in self.tools]:
                known = ", ".join(self.tools) or "none; see tools.manifests"
                raise root.error((*at, *field), f"no tool {missing[0]!r}; the tools are {known}")
        runner = direct
        if task.runner.use == "direct":
            self._check_model(name)
        else:
            runner = self.registry.find("runner", task.runner.use, root, (*at, "runner", "use"), ["direct"])
        tools = {tool: self.tools[tool] for tool in task.tools}
        input_shape = TaskType(task.input, root, (*at, "input")) if task.input else None
        built = Task(
            name,
            task,
            tools,
            tuple(tool.definition for tool in tools.values()),
            self._prompt(name, input_shape),
            input_shape,
            TaskType(task.output, root, (*at, "output")) if task.output else None,
            runner.build(task.runner, root, (*at, "runner")),
            runner.resumable,
            runner.name,
            runner.hooks,
        )
        self.check_runner(built, self.effective.run_budget(name))
        return built

    def check_runner(self, task: Task, limits: Limits) -> None:
        if task.runner_name != "direct":
            check_reach(f"tasks.{task.name}: runner {task.runner_name}", task.reaches, [limits], self.chains)

    def _check_model(self, name: str) -> None:
        at = ("tasks", name, "model")
        if self.backend is None:
            raise self._root.error(at[:2], f"a direct task needs models.provider: {', '.join(_PROVIDERS)}")
        models, model = self.spec.models, self.model_for(self.spec.tasks[name].model or self.default_alias)
        if model is None and models.provider in _PROVIDERS[1:]:
            raise self._root.error(at, "name a model here, or in models.default")
        # Asked even without max_usd, so that the price table is loaded before any run's deadline starts.
        if not self.backend.is_priced(model) and self.effective.run_budget(name).max_usd is not None:
            raise self._root.error(at, no_price(model or models.provider))

    def _prompt(self, name: str, input_shape: TaskType | None) -> PromptTemplate | None:
        if not (reference := self.spec.tasks[name].prompt):
            return None
        try:
            file = find_prompt(self.effective.folder / self.spec.prompts.dir, reference)
            return PromptTemplate(file, input_shape.fields if input_shape else None)
        except SpecError as error:
            raise self._root.error(("tasks", name, "prompt"), error.message) from None
