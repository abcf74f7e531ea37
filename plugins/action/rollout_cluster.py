# SPDX-License-Identifier: Apache-2.0
"""Private: the call that ends each stage of a rollout. Its reply names the next stage."""

from __future__ import annotations

import atexit
from typing import Any

from ..plugin_utils import (
    identity,
    inventory,
    notices,
    report_file,
    rollout_outcome,
    run_state,
    screen,
)
from ..plugin_utils.api_action import ApiAction
from ..plugin_utils.untrusted import Result

MOST_PEERS = 3


@atexit.register
def _name_what_ansible_left() -> None:
    """No task follows a missing handler, Ctrl-C, or the loss of every host of a batch.

    Ansible loads this file in its main process, and its workers run no such function.
    """
    if run_state.cursor().next and (lines := rollout_outcome.in_doubt()):
        lines.append("Ansible ended in mid-batch. Next: the same command again, or restore.")
        screen.show(lines)


class ActionModule(ApiAction):
    def act(self, task_vars: dict[str, Any]) -> Result:
        identity.require_live_controller()
        given, cursor = self._task.args, run_state.cursor()
        stage = given["stage"]
        if self.is_first_host:
            if given["operation"]:
                cursor = self._start(cursor, task_vars)
            cursor.errors = []
            if stage == "begin":
                self._begin_batch(cursor)
            cursor.save()
        hosts = self._hosts()
        notices.show_new({name: entry.get("warnings", []) for name, entry in hosts.items()})
        call = self._call(cursor, hosts, task_vars)
        result = self.ask(task_vars, call=call)
        if (holder := result.get("reply", {}).get("holder")) and identity.is_dead(holder):
            result = self.ask(task_vars, call=call | {"dead_holder": holder})
        if reply := result.pop("reply", None):
            has_failed = reply["outcome"]["failed"]
            if self._task.check_mode and reply["next"]["stage"] == "report" and stage == "plan":
                cursor.has_forecast = bool(result.get("changed")) or not has_failed
            self._keep(cursor, reply, hosts)
            notices.show_new({}, reply["outcome"]["checks"]["warnings"])
            if not has_failed and self._is_counted_elsewhere(task_vars):
                result["changed"] = False
        else:
            cursor.errors.append(result["msg"])
            if self.is_last_host:
                cursor.lose_call()
            cursor.save()
        return result | {"step": stage}

    def _is_counted_elsewhere(self, task_vars: dict[str, Any]) -> bool:
        """A batch counts as a change where it begins, and so does a switch's whole last part.

        Ansible shows a diff only with a change.
        """
        stage = self._task.args["stage"]
        is_in_last_part = stage == "begin" and "_unproxy_round" in task_vars
        return (stage in ("conclude", "watch") or is_in_last_part) and not self._task.diff

    def _start(self, earlier: run_state.Cursor, task_vars: dict[str, Any]) -> run_state.Cursor:
        """In a play with `serial`, each batch goes on with the run of the one before."""
        given, members = self._task.args, run_state.names("members")
        batch = dict.fromkeys(task_vars["ansible_play_batch"])
        if not (earlier.is_new_batch and earlier.operation == given["operation"]):
            earlier = run_state.Cursor(api_host=earlier.api_host)
            # In check mode each batch ends by itself, and the report is still to have them all.
            members = members if self._task.check_mode and not batch.keys() & members else []
            for name in ("run", "outcome", "changes"):
                run_state.write(name, None)
        cursor = run_state.Cursor(
            operation=given["operation"],
            batching=given["batching"],
            next="survey",
            if_lost=earlier.if_lost,
            api_host=earlier.api_host,
            keeps_binaries=given["batching"] != "unknown" and not self._task.check_mode,
        )
        passed = run_state.names("passed") if members else []
        if cursor.batching == "play":
            passed, order = [*passed, *batch], self._task.get_play().order
            cursor.is_last_batch = inventory.is_last_batch(task_vars, order, passed)
        run_state.write("passed", passed)
        run_state.write("members", list(dict.fromkeys(members) | batch))
        run_state.write("user", identity.user(task_vars))
        for name in ("batches", "batch", "in doubt"):
            run_state.write(name, None)
        return cursor

    def _begin_batch(self, cursor: run_state.Cursor) -> None:
        if cursor.is_new_batch:
            run_state.write("batch", self._task.args["hosts"])
        cursor.keeps_binaries = True
        due = [it["name"] for it in run_state.batch() if it["spec"]["is_active"]]
        run_state.write("in doubt", due)

    def _hosts(self) -> dict[str, Any]:
        match self._task.args["stage"]:
            case "survey" | "plan":
                names = self._task.args["hosts"]
            case "finish" | "stop" | "listen":
                names = run_state.names("members")
            case _:
                # Not the play's: Ansible drops a host that the operator's own tasks cannot reach.
                names = run_state.names("batch")
        return {name: entry for name in names if (entry := run_state.host(name))}

    def _call(
        self, cursor: run_state.Cursor, hosts: dict[str, Any], task_vars: dict[str, Any]
    ) -> dict[str, Any]:
        given, fleet = self._task.args, inventory.fleet(task_vars)
        is_last_call = len(cursor.lost) + 1 >= run_state.MOST_LOST_CALLS
        members = run_state.names("members")
        whole_fleet = set(fleet) <= set(members)
        passed = set(members) - set(hosts) if whole_fleet and given["stage"] == "plan" else ()
        return {
            "stage": given["stage"],
            "operation": cursor.operation,
            "batching": cursor.batching,
            "run": run_state.read("run"),
            "hosts": [run_state.for_call(it) for it in hosts.values()],
            "batch": run_state.names("batch"),
            "peers": [host for host in fleet if host not in hosts][:MOST_PEERS],
            "id": identity.own(),
            "api_hosts": int(given["api_hosts"]),
            "repeated": bool(cursor.errors or cursor.lost),
            "may_retry": not (self.is_last_host and is_last_call),
            "lost": cursor.lost[0] if cursor.lost else None,
            "lacks_serial": not self._task.get_play().serial,
            "whole_fleet": whole_fleet,
            "passed_nodes": [run_state.host(name)["spec"]["node"] for name in passed],
            "actors": int(given["actors"]),
        }

    def _keep(self, cursor: run_state.Cursor, reply: dict[str, Any], hosts: dict[str, Any]) -> None:
        screen.show(reply["progress"])
        for name, spec in reply["specs"].items():
            # A task that is ordered anew may never happen, and the last one must not stand for it.
            results = hosts[name].get("results", {}) if spec["is_active"] else {}
            fresh = {task: it for task, it in results.items() if task not in spec["tasks"]}
            verified = reply["verified"].get(name, hosts[name].get("verified", []))
            changed = {"spec": spec, "results": fresh, "verified": verified}
            # The operator's tasks run anew in the second part of a switch.
            changed |= {"notes": {}} if self._task.args["stage"] == "survey" else {}
            run_state.write_host(hosts[name] | changed)
        run_state.write("run", reply["run"])
        run_state.write("outcome", reply["outcome"])
        run_state.write("in doubt", reply["in_doubt"])
        run_state.write("changes", [*(run_state.read("changes") or []), *reply["changes"]])
        if reply["batches"] is not None:
            run_state.write("batches", reply["batches"])
        cursor.next, cursor.is_new_batch = reply["next"]["stage"], reply["next"]["is_new_batch"]
        cursor.if_lost, cursor.pause, cursor.prompt = (
            reply[key] for key in ("if_lost", "pause", "prompt")
        )
        cursor.errors, cursor.lost, cursor.api_host = [], [], self._task.delegate_to
        if cursor.is_new_batch:
            run_state.write("batch", None)
        cursor.save()
        has_begun = cursor.keeps_binaries and self._task.args["stage"] != "survey"
        if has_begun and any(it.get("report") for it in hosts.values()):
            self._report_so_far()

    def _report_so_far(self) -> None:
        """After a kill, or once Ansible has dropped every host of a batch, no task runs."""
        hosts = rollout_outcome.members([])
        report = rollout_outcome.so_far(hosts, bool(self._task.check_mode))
        notices.show_new({}, report_file.write_all(hosts, report)[1])
