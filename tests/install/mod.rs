//! `make install`, and the main job run from the installed tree after it has been moved.

use crate::support::{built, fetched, make, root, run};
use std::path::Path;
use std::process::Command;

/// A command that can find nothing of the checkout's build.
fn outside(program: impl AsRef<std::ffi::OsStr>, folder: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir(folder).env_remove("LD_LIBRARY_PATH").env_remove("MAKEFLAGS");
    command
}

fn assert_trained(report: &str) {
    assert_eq!(report.matches("(ok, at most").count(), 2, "{report}");
    assert!(report.contains("device sim:0"), "the linked client finds the installed adapters: {report}");
}

/// `make install` without `all`, which is built already. Building it again would replace files that other tests use.
fn make_install() -> Command {
    let mut make = make(built("opdock").parent().unwrap());
    make.args(["install", "--old-file=all"]).env_remove("DESTDIR");
    make
}

#[test]
fn any_folder_name_serves_as_a_prefix() {
    let work = tempfile::tempdir().unwrap();
    let prefix = work.path().join("it's \"a\" `prefix`; #1 & 100% *é");
    run(make_install().arg(format!("PREFIX={}/", prefix.display())));
    assert_eq!(work.path().read_dir().unwrap().count(), 1);
    let info = run(outside(prefix.join("bin/opdock"), work.path()).arg("info"));
    assert!(info.contains("*é/lib/opdock-adapters/libopdock_sim.so"), "{info}");
}

#[test]
fn a_prefix_that_is_a_mistake_is_refused() {
    let work = tempfile::tempdir().unwrap();
    std::fs::write(work.path().join("file"), "").unwrap();
    let work_name = work.path().display();
    let cases = [
        (vec!["PREFIX=".to_string()], "PREFIX is empty"),
        (vec!["PREFIX=~/opdock".to_string()], "write $HOME"),
        (vec!["PREFIX=-x".to_string()], "starts with a dash"),
        (vec!["PREFIX=.".to_string()], "is the checkout"),
        (vec![format!("PREFIX={work_name}/file/opdock")], "is not a folder"),
        (vec![format!("DESTDIR={work_name}/stage"), "PREFIX=opt".to_string()], "must be absolute"),
    ];
    for (variables, cause) in cases {
        // Without `install`, so that a failure of this test writes nothing.
        let output = make(built("opdock").parent().unwrap()).arg("check-prefix").args(&variables).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(cause), "{variables:?}: {message}");
    }
}

/// `sudo` keeps a strict umask, and leaves the user's cargo off the path.
#[test]
fn what_sudo_installs_serves_every_user() {
    let work = tempfile::tempdir().unwrap();
    let script = r#"
        mkdir bin
        for tool in make realpath sed cat cksum install ln dirname find; do ln -s "$(command -v $tool)" bin; done
        export PATH=$PWD/bin
        umask 077
        make -C "$0" install PREFIX="$PWD/tree" CARGO_TARGET_DIR="${1%/*}" PROFILE="${1##*/}" >&2
        find tree ! -perm -o=r
        make -C "$0" install PREFIX="$PWD/unbuilt" CARGO_TARGET_DIR="$PWD/empty" 2>&1 | sed -n 's/.*PATH: //p'"#;
    let report =
        run(outside("sh", work.path()).args(["-ec", script]).arg(root()).arg(built("opdock").parent().unwrap()));
    assert_eq!(report, "run make first\n");
    assert!(work.path().join("tree/lib/opdock-adapters/on-demand/libopdock_opencl.so").exists());
    assert!(!work.path().join("unbuilt").exists());
}

#[test]
#[ignore = "needs CMake and pkg-config"]
fn a_moved_install_serves_pkg_config_and_cmake() {
    let work = tempfile::tempdir().unwrap();
    let (stage, tree, project) = (work.path().join("a stage"), work.path().join("moved"), work.path().join("project"));
    run(make_install().arg("PREFIX=/opt/opdock").env("DESTDIR", &stage));
    std::fs::rename(stage.join("opt/opdock"), &tree).unwrap();
    assert_eq!(tree.join("lib/libopdock.so").read_link().unwrap(), Path::new("libopdock.so.1"));
    assert!(run(outside(tree.join("bin/opdock"), work.path()).arg("info")).contains("moved/lib/opdock-adapters"));

    std::fs::create_dir(&project).unwrap();
    let sources = ["examples/digits/.", "tests/loader/load.c", "tests/install/CMakeLists.txt"];
    run(outside("cp", root()).arg("-r").args(sources).arg(&project));
    run(outside("cp", root()).args(["-r", "tests/support"]).arg(work.path()));

    let script = r#"
        ask() { "$PKG_CONFIG" "$@" opdock; }
        c++ -std=c++17 $(ask --cflags) main.cpp -o digits -ldl -pthread
        cc load.c $(ask --cflags --libs) -Wl,-rpath,$(ask --variable=libdir) -o load
        ./load
        $(ask --variable=prefix)/bin/opdock run -n 2 -- \
            ./digits $(ask --variable=library) $(ask --variable=adapterdir)/libopdock_sim.so digits.csv cpu sim"#;
    let shell = || {
        let mut shell = outside("sh", &project);
        shell.env("PKG_CONFIG", fetched("buildtools/bin/pkg-config"));
        shell.env("PKG_CONFIG_PATH", tree.join("lib/pkgconfig"));
        shell
    };
    assert_trained(&run(shell().args(["-ec", script])));

    let script = r#"
        c++ -std=c++17 "$0" $("$PKG_CONFIG" --cflags opdock) -ldl -o first_call
        LD_LIBRARY_PATH=$1/lib "$1"/bin/opdock run -n 2 -- ./first_call"#;
    let first_call = run(shell().args(["-ec", script]).arg(root().join("examples/first_call/main.cpp")).arg(&tree));
    assert_eq!(first_call, "2 ranks\n2 ranks\n");

    let cmake = || outside(fetched("buildtools/bin/cmake"), &project);
    run(cmake().args(["-S", ".", "-B", "build"]).env("CMAKE_PREFIX_PATH", &tree));
    assert_trained(&run(cmake().args(["--build", "build", "--target", "train"])));
}
