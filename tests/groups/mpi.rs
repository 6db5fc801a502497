//! Both MPIs' launchers, and the mpi adapter between two network namespaces.

use crate::job::*;
use crate::launchers::pair_with_token;
use crate::support::{self, run};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// Two hosts, each a network namespace, joined by a veth pair and by nothing else.
struct Network {
    /// For each host, the command that runs a program there.
    entrances: [String; 2],
    folder: tempfile::TempDir,
    _keeper: Running,
}

const ADDRESSES: [&str; 2] = ["10.0.0.1", "10.0.0.2"];

impl Network {
    fn new() -> Self {
        let mut command = Command::new(support::fetched("venv/bin/python"));
        command.arg(support::root().join("tests/support/two_hosts.py")).stdin(std::process::Stdio::piped());
        let mut keeper = Running::start(&mut command);
        let entrances = [keeper.line(), keeper.line()];
        let network = Self { entrances, folder: tempfile::tempdir().unwrap(), _keeper: keeper };

        // Stands in for ssh: runs a command on the named host, which also gets that host name. Its caller is in the
        // user namespace already, so it takes only the last option of an entrance.
        let [first, second] = network.entrances.each_ref().map(|entrance| entrance.rsplit(' ').next().unwrap());
        let script = format!(
            "#!/bin/sh\nnumber=${{1##*.}}; shift\n\
             if [ $number = 1 ]; then network={first}; else network={second}; fi\n\
             exec nsenter $network unshare --uts sh -c \"hostname host$number; $*\"\n"
        );
        run(Command::new("sh").args(["-c", r#"printf %s "$1" > "$0""#]).arg(network.shell()).arg(script));
        std::fs::set_permissions(network.shell(), std::fs::Permissions::from_mode(0o755)).unwrap();
        network
    }

    /// A command for the first host, to which the caller adds a program.
    fn on_first_host(&self, variables: &str) -> Command {
        let mut words = self.entrances[0].split(' ');
        let mut command = clean(words.next().unwrap(), variables);
        // Every user is root in there, so MPI would give them all the same folder in /tmp.
        command.args(words).env("TMPDIR", self.folder.path());
        command
    }

    fn shell(&self) -> PathBuf {
        self.folder.path().join("remote")
    }
}

struct Mpi {
    name: &'static str,
    variables: &'static str,
    adapter: OnceLock<PathBuf>,
}

static OPEN_MPI: Mpi = Mpi {
    name: "openmpi",
    variables: "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp \
                PRTE_MCA_rmaps_default_mapping_policy=slot:oversubscribe PRTE_MCA_hwloc_default_binding_policy=none",
    adapter: OnceLock::new(),
};
static MPICH: Mpi =
    Mpi { name: "mpich", variables: "MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp", adapter: OnceLock::new() };

impl Mpi {
    fn flags(&self) -> [String; 4] {
        let prefix = crate::support::fetched(self.name).display().to_string();
        [format!("-I{prefix}/include"), format!("-L{prefix}/lib"), format!("-Wl,-rpath,{prefix}/lib"), "-lmpi".into()]
    }

    /// Built by the project's own rule, with this MPI's compiler wrapper.
    fn adapter(&self) -> &Path {
        self.adapter.get_or_init(|| {
            let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("groups").join(self.name);
            // Relative where it can be, since make cannot take a path that has a space.
            let out = folder.strip_prefix(support::root()).unwrap_or(&folder).display();
            let mut make = clean("make", "OMPI_CC=cc MPICH_CC=cc");
            make.current_dir(support::root()).args([format!("{out}/libopdock_mpi.so"), format!("OUT={out}")]);
            make.arg(format!("MPICC={}", crate::support::fetched(&format!("{}/bin/mpicc", self.name)).display()));
            run(make.arg(format!("LDFLAGS={}", self.flags()[2])));
            folder.join("libopdock_mpi.so")
        })
    }

    fn launcher(&self) -> PathBuf {
        crate::support::fetched(&format!("{}/bin/mpiexec", self.name))
    }

    fn on_this_host(&self, ranks: usize, variables: &str) -> Command {
        let mut command = clean(self.launcher(), &format!("{} {variables}", self.variables));
        // Open MPI's TCP passes over the loopback interface, which may be the only one.
        command.env("OMPI_MCA_btl", "self,sm").args(["-n", &ranks.to_string()]);
        command
    }

    /// `hosts` is some `a`s and then some `b`s.
    fn on_two_hosts(&self, network: &Network, hosts: &str, variables: &str) -> Command {
        let mut command = network.on_first_host(&format!("{} FI_TCP_IFACE=wire {variables}", self.variables));
        command.arg(self.launcher());
        let slots =
            format!("{}:{},{}:{}", ADDRESSES[0], hosts.matches('a').count(), ADDRESSES[1], hosts.matches('b').count());
        match self.name {
            "mpich" => command.args(["-iface", "wire", "-launcher", "rsh", "-launcher-exec"]),
            _ => command.args(["--prtemca", "plm_ssh_agent"]),
        };
        command.arg(network.shell()).args(["-host", &slots, "-n", &hosts.len().to_string()]);
        command
    }

    fn run_ranks(&self, mut launcher: Command, program: &Path, arguments: &str) -> Running {
        launcher.arg(program).args(arguments.split_whitespace()).arg(format!("adapter={}", self.adapter().display()));
        Running::start(&mut launcher)
    }

    fn run_across(&self, hosts: &str, program: &Path, arguments: &str) -> Vec<String> {
        sorted_lines(&self.run_ranks(self.on_two_hosts(&Network::new(), hosts, ""), program, arguments).finish())
    }

    /// The lines of ranks that fail, and would then be ended by the launcher.
    fn fail_across(&self, hosts: &str, variables: &str, arguments: &str) -> Vec<String> {
        let network = Network::new();
        let mut launcher = self.on_two_hosts(&network, hosts, variables);
        launcher.stderr(std::process::Stdio::null());
        let mut job = self.run_ranks(launcher, &RANK, &format!("{arguments} linger=1"));
        sorted_lines(&hosts.chars().map(|_| job.line() + "\n").collect::<String>())
    }
}

macro_rules! with_each_mpi {
    ($($test:ident),* $(,)?) => {
        $(mod $test {
            #[test]
            #[ignore = "needs Open MPI"]
            fn open_mpi() {
                super::$test(&super::OPEN_MPI);
            }

            #[test]
            #[ignore = "needs MPICH"]
            fn mpich() {
                super::$test(&super::MPICH);
            }
        })*
    };
}

with_each_mpi! {
    two_jobs_on_one_host_need_no_adapter,
    two_hosts_run_every_collective_with_uneven_ranks,
    two_hosts_split_in_a_program_that_runs_mpi_itself,
    two_hosts_move_counts_past_32_bits,
    two_hosts_hear_of_each_others_failures,
    two_hosts_time_out_on_a_silent_rank,
    ranks_that_mpi_did_not_start_are_told_so,
    groups_made_at_the_same_time_never_cross,
    ranks_that_give_different_names_are_told_so,
}

fn two_jobs_on_one_host_need_no_adapter(mpi: &Mpi) {
    // Through a wrapper, so that a rank's parent is not the launcher.
    let start =
        |token| Running::start(mpi.on_this_host(2, "").args(["timeout", "200"]).arg(&*RANK).args(["join", token]));
    let outputs = finish([start("token=3"), start("token=5")]);
    assert_eq!([sorted_lines(&outputs[0]), sorted_lines(&outputs[1])], [pair_with_token(3), pair_with_token(5)]);
}

fn two_hosts_run_every_collective_with_uneven_ranks(mpi: &Mpi) {
    assert_eq!(mpi.run_across("aabbb", &RANK, "values"), reports("aabbb", "shm+mpi"));
}

fn two_hosts_split_in_a_program_that_runs_mpi_itself(mpi: &Mpi) {
    let flags = mpi.flags();
    let flags = [&["-DOWN_MPI", "-Wl,--allow-shlib-undefined"], &flags.each_ref().map(String::as_str)[..]].concat();
    let program = build_rank(&format!("rank_{}", mpi.name), &flags);
    let wanted = [reports("ba", "mpi and staging"), reports("b", "none and staging")].concat();
    assert_eq!(mpi.run_across("abb", &program, "split part=9 device=sim"), sorted_lines(&wanted.join("\n")));
}

fn two_hosts_move_counts_past_32_bits(mpi: &Mpi) {
    // Neither MPI sees more than a piece, so each takes one of the two ways in which the adapter cuts them.
    let arguments = if mpi.name == "mpich" { "huge gathers=1" } else { "huge" };
    assert_eq!(mpi.run_across("ab", &RANK, arguments), reports("ab", "mpi"));
}

fn two_hosts_hear_of_each_others_failures(mpi: &Mpi) {
    let lines = mpi.fail_across("aabb", "", "fault how=refused victim=3");
    assert_all_say(&lines, &["'reduction': 99"]);
    assert_all_say(&lines[1..], &["OPDOCK_PEER_FAILED", "rank 3 failed"]);
    let lines = mpi.fail_across("aab", "OPDOCK_CHECK_COLLECTIVES=1", "fault how=dtype victim=2");
    assert_all_say(&lines, &["OPDOCK_MISMATCH", "but rank 2 called all_reduce(3 x i32, sum)"]);
    assert_all_say(&mpi.fail_across("ab", "", "wrong_size expected=5"), &["OPDOCK_MISMATCH", "rank 0 sent 4 elements"]);
    assert_all_say(
        &mpi.fail_across("ab", "", "wrong_size sent=5"),
        &["OPDOCK_MISMATCH", "sent more than its receiver expects"],
    );
}

fn two_hosts_time_out_on_a_silent_rank(mpi: &Mpi) {
    let lines = mpi.fail_across("ab", "OPDOCK_TIMEOUT_SECONDS=3", "fault how=silent victim=1");
    assert_eq!(lines, ["OPDOCK_TIMEOUT: all_reduce: not every rank arrived within 3 s", "silent"]);
    let lines = mpi.fail_across("ab", "", "fault how=silent victim=1 timeout=1");
    assert_eq!(lines, ["OPDOCK_TIMEOUT: all_reduce: not every rank arrived within 1 s", "silent"]);
}

fn ranks_that_mpi_did_not_start_are_told_so(mpi: &Mpi) {
    let launcher = mpi.on_this_host(1, "RANK=0 WORLD_SIZE=2 OPDOCK_ENGINE=mpi");
    assert_all_say(&[mpi.run_ranks(launcher, &RANK, "join").finish()], &["MPI makes this rank 0 of 1, not 0 of 2"]);
}

fn groups_made_at_the_same_time_never_cross(mpi: &Mpi) {
    let output = mpi.run_ranks(mpi.on_this_host(2, "OPDOCK_ENGINE=mpi"), &RANK, "concurrent").finish();
    assert_eq!(sorted_lines(&output), reports("aa", "shm"));
}

fn ranks_that_give_different_names_are_told_so(mpi: &Mpi) {
    let mut launcher = mpi.on_this_host(2, "OPDOCK_ENGINE=mpi OPDOCK_TIMEOUT_SECONDS=3");
    launcher.args(["sh", "-c", r#"exec "$0" "$@" name=$$"#]).stderr(std::process::Stdio::null());
    let mut job = mpi.run_ranks(launcher, &RANK, "join linger=1");
    assert_all_say(&[job.line(), job.line()], &["OPDOCK_TIMEOUT", "was making a group of another name"]);
}
