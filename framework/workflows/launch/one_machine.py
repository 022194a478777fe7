"""Starts the ranks of a run on one machine, through torch's elastic agent."""

from concurrent.futures import ThreadPoolExecutor, wait

from framework.host.errors import Interrupted
from framework.host.processes import StopSignals
from framework.workflows.claim import Claim, Job, claimed
from framework.workflows.launch.failures import Kind
from framework.workflows.launch.mailbox import ABORT, JOB, OUTCOME, SECONDS_BETWEEN_LOOKS, STOP, new_mailbox
from framework.workflows.rank import Outcome, run_rank


def launch(job: Job, signals: StopSignals, processes: int) -> Outcome:
    with claimed(job) as claim:
        return run_rank(job, signals, claim) if claim.finished else _supervise(job, signals, claim, processes)


def _supervise(job: Job, signals: StopSignals, claim: Claim, processes: int) -> Outcome:
    # On use: a single process has no need of the agent, and some builds of torch lack it.
    from framework.workflows.launch.agent import run_on_one_machine

    signals.defer()
    # The agent gets a thread of its own, where it leaves the signals to us. Its handlers would undo nohup,
    # and kill a rank whose step lasts over 30 seconds.
    with new_mailbox() as mailbox, ThreadPoolExecutor(1) as thread:
        mailbox.post(JOB, (job, claim, None))
        agent = thread.submit(run_on_one_machine, mailbox, processes, job.config.run)
        try:
            while not wait([agent], SECONDS_BETWEEN_LOOKS).done:
                if signals.received:
                    mailbox.order(STOP)
        finally:
            mailbox.order(ABORT)
        if failure := agent.result():
            stopped = signals.received and failure.kind is Kind.SIGNAL
            raise Interrupted(signals.received) if stopped else failure.error
        # A signal may have gone to a rank alone.
        theirs = max(outcome.signal for outcome, _ in mailbox.by_rank(OUTCOME).values())
        return Outcome(claim.folder.summary(), signals.received or theirs)
