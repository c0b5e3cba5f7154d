//! Ranks under Open MPI's `mpirun`.

use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crate::parallel::{EXACT, MAP};
use crate::workspace::{ADAPTER, Workspace, succeeds};

const MPIRUN: [&str; 7] =
    ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"];
/// The 14 rows make steps of 6, 6 and 2, and then a second epoch.
const HALF_BATCH: &str = "train.per_device_train_batch_size=3 lora.lora_dropout=0.1";

fn on_two_ranks(workspace: &Workspace, options: &[&str], more: &str) -> Command {
    workspace.command_under(
        &[&MPIRUN, options].concat(),
        &format!("train --adapter lora.toml {EXACT} {HALF_BATCH} {more}"),
    )
}

fn train_alone(workspace: &Workspace, more: &str) {
    workspace.train(&format!("{EXACT} {HALF_BATCH} train.per_device_train_batch_size=6 {more}"));
}

#[test]
fn two_ranks_equal_one_process_with_twice_the_batch() {
    let workspace = Workspace::new();
    train_alone(&workspace, "train.output_dir=alone");
    let printed = succeeds(&mut on_two_ranks(&workspace, &[], MAP));
    assert_eq!(printed.matches("Trained 4 steps").count(), 1);
    workspace.assert_same_run("run", "alone");
    let summary = workspace.json("run/summary.json");
    assert_eq!(summary["tokens_by_rank"].as_array().unwrap().len(), 2);
    assert_eq!(summary["peak_bytes_by_device"].as_object().unwrap().len(), 4);

    std::fs::remove_dir_all(workspace.path("run/checkpoint-4")).unwrap();
    train_alone(&workspace, "--resume");
    workspace.assert_same_run("run", "alone");
}

#[test]
fn bad_input_is_reported_once_and_ranks_with_other_data_are_refused() {
    let workspace = Workspace::new();
    let message = workspace.fails(2, &mut on_two_ranks(&workspace, &[], "train.data_parallel=3"));
    assert_eq!(message.matches("the launcher started 2 ranks").count(), 1, "{message}");

    let rows = String::from_utf8(workspace.read("rows.jsonl")).unwrap();
    workspace.write("rows-0.jsonl", &rows);
    workspace.write("rows-1.jsonl", rows.split_once('\n').unwrap().1);
    let by_rank = ["sh", "-c", r#"PEFT_DATA__TRAIN=rows-$OMPI_COMM_WORLD_RANK.jsonl exec "$@""#, "sh"];
    let message = workspace.fails(2, &mut on_two_ranks(&workspace, &by_rank, ""));
    assert!(message.contains("differ in their training rows"), "{message}");
}

/// Sends `signal` to rank 1 of a long run once it has a checkpoint.
fn interrupt(workspace: &Workspace, signal: &str) -> Child {
    let noting_pid = ["sh", "-c", r#"echo $$ > pid-$OMPI_COMM_WORLD_RANK; exec "$@""#, "sh"];
    let mut command =
        on_two_ranks(workspace, &noting_pid, "train.max_steps=100000 train.lr_scheduler_type=constant");
    let mut child = command.env("PEFT_RANK_TIMEOUT", "5").stderr(Stdio::piped()).spawn().unwrap();
    while !workspace.path("run/checkpoint-2").exists() {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(5));
    }
    let pid = String::from_utf8(workspace.read("pid-1")).unwrap();
    succeeds(Command::new("kill").args(["-s", signal, pid.trim()]));
    child
}

#[test]
fn when_a_rank_dies_or_falls_silent_the_others_stop_and_resuming_carries_on() {
    for (signal, status, words) in
        [("KILL", 137, "signal 9"), ("STOP", 1, "has not answered"), ("TERM", 130, "stopped")]
    {
        let workspace = Workspace::new();
        let output = interrupt(&workspace, signal).wait_with_output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(status) && log.contains(words), "{:?}: {log}", output.status);

        let steps = workspace.checkpoints("run").last().unwrap() + 2;
        let more = format!("train.max_steps={steps} train.lr_scheduler_type=constant");
        succeeds(&mut on_two_ranks(&workspace, &[], &format!("{more} --resume")));
        succeeds(&mut on_two_ranks(&workspace, &[], &format!("{more} train.output_dir=unbroken")));
        assert!(workspace.read(&format!("run/{ADAPTER}")) == workspace.read(&format!("unbroken/{ADAPTER}")));
        assert_eq!(workspace.metrics("run"), workspace.metrics("unbroken"));
    }
}

/// Two network namespaces and the cable between them, removed when dropped.
struct Hosts([String; 2]);

impl Hosts {
    const ADDRESSES: [&str; 2] = ["10.77.0.1", "10.77.0.2"];

    fn new() -> Self {
        let hosts = Self([0, 1].map(|index| format!("peft-{}-{index}", std::process::id())));
        let ip = |line: String| succeeds(Command::new("ip").args(line.split(' ')));
        hosts.0.iter().for_each(|host| drop(ip(format!("netns add {host}"))));
        ip(format!("link add wire netns {} type veth peer name wire netns {}", hosts.0[0], hosts.0[1]));
        for (host, address) in hosts.0.iter().zip(Self::ADDRESSES) {
            ip(format!("-n {host} address add {address}/24 dev wire"));
            ["lo", "wire"].into_iter().for_each(|link| drop(ip(format!("-n {host} link set {link} up"))));
        }
        hosts
    }

    fn received_bytes(&self) -> usize {
        let counter = ["netns", "exec", &self.0[0], "cat", "/sys/class/net/wire/statistics/rx_bytes"];
        succeeds(Command::new("ip").args(counter)).trim().parse().unwrap()
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0.iter().for_each(|host| drop(Command::new("ip").args(["netns", "delete", host]).status()));
    }
}

#[test]
#[ignore = "needs root and iproute2; scripts/check-mpi runs it"]
fn ranks_on_two_hosts_equal_one_process() {
    let (workspace, hosts) = (Workspace::new(), Hosts::new());
    // It stands in for ssh. With a name of its own, the second host is another machine to Open MPI.
    let agent = format!(
        "#!/bin/sh\nshift\nexec ip netns exec {} unshare --uts sh -c \"hostname second; $*\"\n",
        hosts.0[1]
    );
    workspace.write("agent", agent);
    std::fs::set_permissions(workspace.path("agent"), std::fs::Permissions::from_mode(0o755)).unwrap();
    let (agent, addresses) = (workspace.path("agent"), Hosts::ADDRESSES.join(","));
    let options =
        ["--host", &addresses, "--mca", "plm_rsh_agent", agent.to_str().unwrap(), "--mca", "btl", "tcp,self"];
    let launcher = [&["ip", "netns", "exec", &hosts.0[0]], &MPIRUN[..], &options].concat();
    let line = format!("train --adapter lora.toml {EXACT} {HALF_BATCH} model.device_map=cpu");
    succeeds(&mut workspace.command_under(&launcher, &line));

    train_alone(&workspace, "train.output_dir=alone");
    workspace.assert_same_run("run", "alone");
    // Each of the four steps sends the gradients, and little else.
    let gradients = 4 * workspace.read(&format!("run/{ADAPTER}")).len();
    assert!((gradients / 2..3 * gradients).contains(&hosts.received_bytes()), "{}", hosts.received_bytes());
}
