//! `deploy/compose.yaml` without Docker: its own commands, variables, health checks and
//! configuration run as local processes, and only the addresses are changed.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use offramp_tests::{
    Jaeger, Kafka, Nats, Process, Redis, binary, command, free_port, repository, scratch_dir, wait,
};
use serde_json::Value;

/// The Dockerfile's `OFFRAMP_CONFIG`.
pub const CONFIG_PATH: &str = "/etc/offramp/offramp.toml";

/// One of the programs of `deploy/local/tool`, in the root of the checkout.
pub fn tool(name: &str) -> Command {
    let mut tool = command(repository().join("deploy/local/tool"));
    tool.arg(name).current_dir(repository());
    tool
}

pub fn words(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().unwrap().iter().map(|word| word.as_str().unwrap())
}

fn stack() -> Value {
    let mut compose = tool("docker-compose");
    compose.args("-f deploy/compose.yaml --profile metrics config --format json".split(' '));
    let output = Process::spawn("docker-compose", compose.env_remove("CONSOLE_TOKEN")).wait();
    assert_eq!(output.assert_code(0).stderr, "", "Compose warns");
    serde_json::from_str(&output.stdout).unwrap()
}

#[test]
#[ignore = "needs Compose"]
fn the_stack_is_valid_private_and_scalable() {
    let stack = stack();
    let dockerfile = fs::read_to_string(repository().join("deploy/Dockerfile")).unwrap();
    assert!(dockerfile.contains(&format!("ENV OFFRAMP_CONFIG={CONFIG_PATH}\n")));
    for (name, service) in stack["services"].as_object().unwrap() {
        let list = |key: &str| service[key].as_array().cloned().unwrap_or_default();
        assert!(list("ports").iter().all(|port| port["host_ip"] == "127.0.0.1"), "{name}");
        for volume in list("volumes") {
            let source = fs::canonicalize(volume["source"].as_str().unwrap()).expect(name);
            assert!(
                source.starts_with(repository().canonicalize().unwrap()),
                "{name} mounts {source:?}"
            );
        }
        if let Some(stage) = service["build"]["target"].as_str() {
            assert!(dockerfile.contains(&format!(" AS {stage}\n")), "{name}");
        }
        if name.starts_with("emails-") {
            // Either would keep a second replica from starting.
            assert!(service["ports"].is_null() && service["container_name"].is_null(), "{name}");
        }
    }
}

#[test]
#[ignore = "needs Compose and Jaeger"]
fn the_stacks_own_commands_pass_its_smoke_test_and_scale() {
    let (stack, dir) = (stack(), scratch_dir("compose"));
    // No other scenario may use the stack's topic and group, `emails`.
    let kafka = Kafka::shared();
    let (redis, nats, jaeger) = (Redis::new(&[]), Nats::new(&[]), Jaeger::new(&[]));
    let local = |port: u16| format!("127.0.0.1:{port}");
    let (handler, console) = (local(free_port()), local(free_port()));
    let shared = [
        ("kafka:29092", kafka.brokers().to_owned()),
        ("redis:6379", redis.address()),
        ("nats:4222", nats.address()),
        ("jaeger:4317", local(jaeger.grpc_port())),
        ("handler:8000", handler.clone()),
        ("0.0.0.0:8000", handler.clone()),
        ("127.0.0.1:8000", handler),
        ("0.0.0.0:8470", console.clone()),
    ];
    let relocate =
        |text: &str| shared.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to));
    let config = dir.join("offramp.toml");
    fs::write(
        &config,
        relocate(&fs::read_to_string(repository().join("deploy/offramp.toml")).unwrap()),
    )
    .unwrap();
    let folders =
        [dir.clone(), binary("offramp").with_file_name(""), repository().join("deploy/sample")];
    let path =
        env::join_paths(folders.into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap())))
            .unwrap();

    let topics = words(&stack["services"]["topics"]["command"]).skip(1).map(relocate);
    // The harness passes this one itself.
    let topics = topics.filter(|word| *word != format!("--bootstrap-server={}", kafka.brokers()));
    Process::spawn("topics", kafka.tool("TopicCommand").args(topics)).wait().assert_code(0);
    let mut processes = Vec::new();
    let services = stack["services"].as_object().unwrap();
    for (name, service) in services.iter().filter(|(_, service)| service["build"].is_object()) {
        let listen = local(free_port());
        let own = |word| {
            relocate(word).replace("127.0.0.1:9090", &listen).replace("0.0.0.0:9090", &listen)
        };
        let mut line = words(&service["command"]).map(own);
        let mut program = command(line.next().unwrap());
        program.args(line).env("PATH", &path).current_dir(&dir);
        if service["volumes"][0]["target"] == CONFIG_PATH {
            program.env("OFFRAMP_CONFIG", &config);
        } else {
            program.env("OFFRAMP_CONFIG", "not-mounted");
        }
        for (variable, value) in service["environment"].as_object().into_iter().flatten() {
            program.env(variable, own(value.as_str().unwrap()));
        }
        let process = Process::spawn(name, &mut program);
        if service["healthcheck"].is_object() {
            let check: Vec<_> = words(&service["healthcheck"]["test"]).skip(1).map(own).collect();
            wait::until(&format!("{name} to be healthy"), || {
                assert!(process.is_running(), "{name} has ended");
                command(&check[0]).args(&check[1..]).output().unwrap().status.success()
            });
        }
        processes.push(process);
    }

    // The scaler as `deploy/up` runs it. Its `docker` notes the call, and has Compose parse it.
    let compose = repository().join("deploy/local/tool");
    let docker = format!(
        "#!/bin/sh\nshift\n'{}' docker-compose \"$@\" --help >/dev/null && echo \"$*\" >>calls\n",
        compose.display()
    );
    fs::write(dir.join("docker"), docker).unwrap();
    fs::set_permissions(dir.join("docker"), fs::Permissions::from_mode(0o755)).unwrap();
    let mut scaler = command(binary("offramp-scaler"));
    processes.push(Process::spawn("scaler", scaler.env("PATH", &path).current_dir(&dir)));

    let mut smoke = command(repository().join("deploy/smoke"));
    smoke.arg("--check").env_remove("CONSOLE_TOKEN");
    smoke.env("CONSOLE_URL", format!("http://{console}")).env("JAEGER_URL", &jaeger.query_url);
    Process::spawn("smoke", &mut smoke).wait_within(Duration::from_secs(600)).assert_code(0);
    wait::within(wait::patience() * 3, "the burst to bring more workers", || {
        let calls = fs::read_to_string(dir.join("calls")).unwrap_or_default();
        let scalings = calls.lines().map(|call| call.split_once("--scale ").unwrap().1);
        let mut scalings = scalings.map(|rest| rest.split([' ', '=']).collect::<Vec<_>>());
        scalings
            .find(|call| {
                assert!(services.contains_key(call[0]) && call[2] == call[0], "{call:?}");
                call[0] == "emails-worker" && call[1].parse::<u32>().unwrap() > 1
            })
            .map(drop)
    });
    for process in &processes {
        assert!(process.is_running(), "{} has ended", process.name());
    }
}
