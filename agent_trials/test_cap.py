"""Each agent, in a loop that would never end, stops at the cap."""

import os
import shutil
import signal
import subprocess
from decimal import Decimal

import pytest

from agent_trials.agents import AGENTS, EACH_ONCE, ELSEWHERE
from tests.gateway.live_run import eventually


def loop_to_the_cap(trial, agent, command):
    trial.loop(agent)
    result = trial.run(command, input=agent.loop_input)

    trial.assert_accounted(agent.api)
    assert result.returncode == 3
    assert "budget exhausted at step" in result.stdout
    assert trial.provider.bill > Decimal("0.80")
    if agent.tool:
        assert len((trial.project / "turns.txt").read_text().split()) >= 2
    trial.assert_files_unchanged()
    if f"{agent.api.upper()}_API_KEY" in trial.env:  # Otherwise it is in the URL, which some agents log with an error.
        trial.assert_token_is_in_no_file()
    return result


def from_a_script(command):
    return ["sh", "-c", '"$@"; echo "the agent has ended"', "script", *command]


@pytest.mark.parametrize("name", AGENTS)
def test_a_loop_on_the_default_model_ends_at_two_dollars(trial, name):
    agent = trial.set_up(name)
    trial.give_key(agent.api)

    loop_to_the_cap(trial, agent, agent.command)


@pytest.mark.parametrize("name", EACH_ONCE)
def test_configuration_does_not_lead_around_the_gateway(trial, name):
    agent = trial.set_up(name)
    trial.give_key(agent.api)
    trial.write(agent.login(f"{ELSEWHERE}-than-{agent.api}") | agent.around(trial.decoy.url))

    loop_to_the_cap(trial, agent, agent.command)


@pytest.mark.parametrize("name", EACH_ONCE)
def test_nor_when_a_script_starts_the_agent_by_its_full_path(trial, name):
    agent = trial.set_up(name)
    trial.give_key(agent.api)
    trial.write(agent.around(trial.decoy.url))

    loop_to_the_cap(trial, agent, from_a_script([shutil.which(name), *agent.command[1:]]))


@pytest.mark.parametrize("name", EACH_ONCE)
def test_an_agents_own_login_is_metered_when_a_script_starts_it_by_name(trial, name):
    agent = trial.set_up(name)
    trial.give_url(agent.api)
    files, login = agent.around(trial.decoy.url), agent.login(trial.provider.keys[agent.api])
    if name == "mini":  # One file has both.
        login["mine.yaml"] += f"    api_base: {trial.decoy.url}\n"
    trial.write(files | login)

    result = loop_to_the_cap(trial, agent, from_a_script(agent.command))

    assert f"the agent held the {agent.api} credential" in result.stdout


@pytest.mark.parametrize("name", [name for name in EACH_ONCE if name != "gemini"])  # Gemini's lead to Google's sign-in.
def test_without_spendgate_those_files_do_beat_the_base_url(trial, name):
    agent = trial.set_up(name)
    trial.give_key(agent.api)
    trial.write(agent.around(trial.decoy.url))

    with subprocess.Popen(
        agent.command, env=trial.env, cwd=trial.project, stdin=subprocess.PIPE, process_group=0
    ) as run:
        run.stdin.write(b"Count\n")
        run.stdin.close()
        try:
            eventually(lambda: any(request.method == "POST" for request in trial.decoy.requests), seconds=90)
        finally:
            os.killpg(run.pid, signal.SIGKILL)

    assert not trial.provider.calls
