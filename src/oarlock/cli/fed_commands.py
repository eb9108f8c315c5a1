"""The commands under `oarlock fed`. As in `commands.py`, their docstrings are their `--help`."""

import json
import shlex
import threading
from collections.abc import Callable, Set
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from oarlock.cli import fed_members
from oarlock.cli.flags import SECTIONS, Command, Json, explicit, with_settings
from oarlock.config import federation as own
from oarlock.config import resolve
from oarlock.errors import TrainingFailed, listing

fed = App(
    name="fed",
    help="Federated learning: train one model across sites (silos) that cannot share data.",
    sort_key=5,
)
InviteHours = Annotated[float, Parameter(help="How long an unused invite lasts.")]

Run = Annotated[str | None, Parameter(help="The run's name. Default: the one that was served last.")]


def _with(allowed: Set[str]) -> Callable[[Command], Command]:
    """Show only the `allowed` flags in the help.

    The others are still parsed, so that the error can say where they belong.
    """
    return with_settings(*SECTIONS, hidden=resolve.names(own.FederationSettings) - allowed)


@fed.command(sort_key=1)
def init(
    folder: Path,
    /,
    *,
    silos: str,
    host: str | None = None,
    port: int | None = None,
    invite_hours: InviteHours = own.INVITE_HOURS,
    broker: str | None = None,
    bucket: str | None = None,
    region: str | None = None,
    ca_file: Path | None = None,
) -> None:
    """Create a federation, with a certificate authority and an invite for each silo.

    Parameters
    ----------
    folder
        A new folder, on the coordinator's machine.
    silos
        The names of the participating sites, separated by commas.
    host
        The coordinator's name or IP address, as the silos reach it. After commas, other names for its certificate.
        Default: localhost.
    port
        The port that the silos connect to. Default: 8443.
    broker
        If no party can open a port: mqtts://HOST:PORT of an MQTT broker that all connect to, in place of --host.
    bucket
        With --broker: https://HOST:PORT/BUCKET/PREFIX of an S3 bucket, for the models. The prefix is optional.
    region
        The bucket's region. Default: us-east-1.
    ca_file
        The CA certificate of the broker or the bucket, if that is a private CA.
    """
    from oarlock.federation.pki import membership

    invites = membership.init(
        folder, silos, host, port, invite_hours, broker=broker, bucket=bucket, region=region, ca_file=ca_file
    )
    print("Give each silo its invite, privately. It works once:", *invites, sep="\n  ")
    print(
        f"Then, here:       oarlock fed serve {shlex.quote(str(folder))} TASK   (or fed check, to look first)"
    )
    print("And at each silo: oarlock fed join INVITE TASK")
    if broker:
        print(
            "Each party sets its own OARLOCK_MQTT_USER, OARLOCK_MQTT_PASSWORD, "
            "OARLOCK_S3_ACCESS_KEY and OARLOCK_S3_SECRET_KEY"
        )


@fed.command(sort_key=1.5)
@_with(own.FOR_CHECK)
def check(folder: Path, task: str | None = None, /, **flags: Any) -> None:
    """Before training, compare the silos' data and run one trial step at each.

    Each silo answers from its fed join, as far as its policy allows. Later runs of the table task then scale all silos'
    features by the pooled statistics. It fails if a silo could not train.

    Parameters
    ----------
    folder
        From fed init.
    task
        As for fed serve, with the settings to use in the trial step.
    """
    values = explicit(flags, own.FederationSettings)
    from oarlock.federation.coordinator import check as checking

    steps = checking.check(folder, task, **values)["dry_steps"]
    if failed := [silo for silo, step in steps.items() if step["failure"]]:
        raise TrainingFailed(
            f"{listing(failed, 12)} cannot train yet; fix the problems above, and check again"
        )


@fed.command(sort_key=2)
@_with(own.FOR_SERVE)
def serve(folder: Path, task: str | None = None, /, **flags: Any) -> None:
    """Run the coordinator (server). Run it again to resume.

    Parameters
    ----------
    folder
        From fed init. The models and the metrics are written into it, or with --run into its runs/NAME.
    task
        As for train, or an ArraySilo, or a FedML file. The coordinator needs its model, and no training data.
    """
    values = explicit(flags, own.FederationSettings)
    from oarlock.federation.coordinator import serve as serving

    serving.serve(folder, task, **values)


@fed.command(sort_key=3)
@_with(own.FOR_JOIN | {"algorithm"})
def join(invite: Path, task: str | None = None, /, **flags: Any) -> None:
    """Take part as a silo (client). Run it again to rejoin.

    The training settings come from the coordinator. The silo's key, policy, state and final models are kept in
    --output-dir, by default runs/SILO-FEDERATION. It waits --timeout seconds for a coordinator that does not answer,
    or with --stay without limit.

    Parameters
    ----------
    invite
        The file that the coordinator's owner gave you.
    task
        As for train, or an ArraySilo, or a FedML file.
    """
    values = explicit(flags, own.FederationSettings)
    from oarlock.federation.silo import join as joining

    joining.join(invite, task, **values)


@fed.command(sort_key=4)
@_with(own.FOR_SIMULATE)
def simulate(task: str | None = None, /, **flags: Any) -> None:
    """Simulate a federation on this machine.

    Each silo has its own data folder, or a partition of the task's data. --nproc processes train the silos in
    turn; the default is one for each core or GPU. Run it again with the same --output-dir to resume.

    Parameters
    ----------
    task
        As for train, or a FedML file. Default: digits.
    """
    values = explicit(flags, own.FederationSettings)
    from oarlock.federation.simulation import simulate as simulation

    simulation.simulate(task, **values)


@fed.command(sort_key=5)
@_with(own.FOR_MPI)
def mpi(task: str | None = None, /, **flags: Any) -> None:
    """Run a federation under mpirun: rank 0 coordinates, and each other rank is a silo.

    Give each silo its data with --partition, or with {silo} or {rank} in --data-dir and --set. Run it again with
    the same --output-dir to resume.

    Parameters
    ----------
    task
        As for train, or an ArraySilo, or a FedML file.
    """
    values = explicit(flags, own.FederationSettings)
    from oarlock.federation.transport.mpi import launch

    launch.mpi(task, **values)


@fed.command(sort_key=6)
def status(folder: Path, /, *, run: Run = None, page: str | None = None, as_json: Json = False) -> None:
    """Show a run's progress, silos and metrics.

    Parameters
    ----------
    folder
        The coordinator's folder, or a simulation's.
    page
        Also serve the status page, at PORT or HOST:PORT, until Ctrl-C.
    as_json
        Print JSON, with all lines of metrics.jsonl.
    """
    address = resolve.checked({"page": page}, kind=own.FederationSettings).get("page")
    from oarlock.cli import fed_printing
    from oarlock.federation.coordinator import status as reading

    found = reading.status(folder, run)
    print(json.dumps(found) if as_json else fed_printing.status_text(found), flush=True)
    if address:
        from oarlock.federation.coordinator.page import served

        with served(folder, address, run) as url:
            print(f"Status page: {url}", flush=True)
            threading.Event().wait()


@fed.command(sort_key=6.1)
def report(folder: Path, /, *, run: Run = None, output: Path | None = None) -> None:
    """Write an HTML report: local against federated results, curves and privacy.

    Parameters
    ----------
    folder
        The coordinator's folder, or a simulation's.
    output
        Default: report.html in the run's folder.
    """
    from oarlock.federation.report import document

    print(f"Wrote {document.report(folder, run, output)}")


@fed.command(sort_key=6.2)
def stop(folder: Path, /, *, run: Run = None) -> None:
    """End a run at its last completed round, and write the final model.

    To continue it later, serve it with another --rounds.
    """
    from oarlock.federation.coordinator import control

    print(f"The run has ended. Model: {control.stop(folder, run)}")


@fed.command(sort_key=6.3)
def rewind(folder: Path, /, *, round: str, run: Run = None) -> None:
    """Roll a run back to a round that it has kept. Nothing is deleted.

    Parameters
    ----------
    folder
        The coordinator's folder, or a simulation's.
    round
        The round's number, or best.
    """
    from oarlock.federation.coordinator import control, status

    undone, number = control.rewind(folder, round, run), status.status(folder, run)["rounds_done"]
    print(f"Back at round {number}; what came after is in {undone}")
    print(f"The run's command now continues from there, or with --rounds {number} delivers that model")


@fed.command(sort_key=7)
def invite(folder: Path, silo: str, /, *, invite_hours: InviteHours = own.INVITE_HOURS) -> None:
    """Invite another silo. It takes part from the round after it joins."""
    from oarlock.federation.pki import membership

    print(f"Wrote {membership.invite(folder, silo, invite_hours)}")


@fed.command(sort_key=8)
def renew(folder: Path, silo: str, /, *, invite_hours: InviteHours = own.INVITE_HOURS) -> None:
    """Write a new invite for a silo whose invite or certificate has expired, whose key is lost, or that was revoked."""
    from oarlock.federation.pki import membership

    print(f"Wrote {membership.renew(folder, silo, invite_hours)}")


@fed.command(sort_key=9)
def revoke(folder: Path, silo: str, /) -> None:
    """Revoke a silo's access, with immediate effect."""
    from oarlock.federation.pki import membership

    membership.revoke(folder, silo)
    print(f"Revoked {silo}")


fed.command(fed_members.move, sort_key=10)
fed.command(fed_members.audit, sort_key=11)
