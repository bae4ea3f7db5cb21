#!/bin/sh
# Runs a command beside a one-node Slurm on loopback, and stops the Slurm afterwards.
# Needs root, and Debian's slurm-wlm and munge. All state is in a temporary folder.
#
#     sudo tests/sweep/one_node_slurm.sh .venv/bin/pytest tests/sweep/test_slurm.py
set -eu
PATH="$PATH:/usr/sbin"
state=$(mktemp -d)
daemons=""

stop() {
    if [ -n "$daemons" ]; then
        timeout 10 scancel --partition=tests --signal=KILL --full 2>/dev/null || true
        timeout 10 scancel --partition=tests 2>/dev/null || true
        for _ in 1 2 3 4 5 6 7 8 9 10; do
            [ -n "$(timeout 5 squeue --noheader 2>/dev/null)" ] && sleep 1
        done
        kill $daemons 2>/dev/null || true
        wait
    fi
    rm -rf "$state"
}
trap stop EXIT
trap 'exit 130' INT TERM

free_port() {
    python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

chmod 755 "$state"
mkdir "$state/controller" "$state/node"
export SLURM_CONF="$state/slurm.conf" DGCLI_TEST_SLURM=1
cat > "$SLURM_CONF" <<CONF
ClusterName=tests
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$(free_port)
SlurmdPort=$(free_port)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$state/munge.socket,cred_expire=10
SlurmUser=root
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MailProg=/bin/true
NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=tests Nodes=node Default=YES MaxTime=60 State=UP
CONF

(umask 077 && head -c 1024 /dev/urandom > "$state/munge.key")
munged --foreground --key-file="$state/munge.key" --socket="$state/munge.socket" --pid-file="$state/munged.pid" \
    --seed-file="$state/munged.seed" > "$state/munged.log" 2>&1 &
daemons=$!
sleep 1
slurmctld -D > "$state/slurmctld.log" 2>&1 &
daemons="$daemons $!"
slurmd -D -N node > "$state/slurmd.log" 2>&1 &
daemons="$daemons $!"

tries=0
until [ "$(timeout 3 sinfo --noheader --format=%T 2>/dev/null)" = idle ]; do
    tries=$((tries + 1))
    if [ "$tries" -gt 15 ]; then
        echo "Slurm did not start:" >&2
        tail -n 15 "$state"/*.log >&2
        exit 1
    fi
    sleep 1
done
"$@"
