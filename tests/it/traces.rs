//! Traces and logs, as a collector and a log reader see them.

use std::collections::BTreeSet;

use offramp_tests::{
    Collector, Gate, Process, Record, Reply, SERVICES, Scenario, SecuredKafka, Span,
};
use serde_json::{Value, json};

pub const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
pub const PRODUCER: &str = "b7ad6b7169203331";
const OTHER_TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

pub fn traced(number: u64) -> Record {
    Record::numbered(number).header("traceparent", format!("00-{TRACE}-{PRODUCER}-01"))
}

fn unsampled(number: u64) -> Record {
    Record::numbered(number).header("traceparent", format!("00-{OTHER_TRACE}-{PRODUCER}-00"))
}

fn drain_with(s: &Scenario, variables: &[(&str, &str)]) -> Process {
    let mut command = s.command("offramp");
    s.spawn(command.args(["run", "--until-drained"]).envs(variables.iter().copied()))
}

fn offsets(spans: &[Span]) -> BTreeSet<u64> {
    spans.iter().map(Span::offset).collect()
}

#[test]
fn one_trace_runs_from_the_producer_through_four_processes_into_the_handler() {
    let (s, collector) = (Scenario::new(), Collector::default());
    s.config.set("telemetry", json!({ "otlp": collector.grpc_url(), "sample": 0 }));
    s.handler.reply(|call| Reply::fail_if(call.number() == 1 && call.attempt() == 1));
    s.send([Record::numbered(0), traced(1), unsampled(2)]);
    let processes = SERVICES.map(|service| {
        s.spawn(s.command(&format!("offramp-{service}")).args(["--log-format", "json"]))
    });
    s.await_drained();
    s.until("the commit span", || !collector.named("commit").is_empty());
    processes.iter().for_each(Process::stop);

    let [stage, waits, handles, commit] =
        ["stage", "wait", "handle", "commit"].map(|name| collector.named(name));
    assert_eq!([stage.len(), waits.len(), handles.len(), commit.len()], [1, 2, 2, 1]);
    assert_eq!(collector.spans().len(), 6);
    assert_eq!(stage[0].parent, PRODUCER);
    for ((spans, service), process) in
        [&stage, &waits, &handles, &commit].iter().zip(SERVICES).zip(&processes)
    {
        for span in *spans {
            assert_eq!((span.trace.as_str(), span.offset()), (TRACE, 1));
            assert!(span.name == "stage" || span.parent == stage[0].id, "{span:?}");
            assert_eq!(span.get("service.name"), format!("offramp-{service}"));
            assert!(span.get("service.instance.id").ends_with(&format!(":{}", process.id())));
            assert_eq!(span.get("messaging.system"), "kafka");
            assert_eq!(span.get("messaging.destination.name"), s.topic);
            assert_eq!(span.get("messaging.consumer.group.name"), s.group.name());
        }
    }
    for (n, call) in s.handler.calls_of(1).iter().enumerate() {
        let (wait, handle) = (&waits[n], &handles[n]);
        assert_eq!(call.header("traceparent").unwrap(), format!("00-{TRACE}-{}-01", handle.id));
        assert_eq!(handle.get("messaging.message.id"), call.id());
        for span in [wait, handle] {
            assert_eq!(span.get("offramp.attempt"), call.attempt().to_string());
        }
        assert!(wait.end_ns <= handle.end_ns && handle.end_ns <= commit[0].end_ns);
    }
    assert!(handles[0].error.as_ref().unwrap().contains("500"), "{handles:?}");
    assert_eq!(handles[1].error, None);

    // What is not sampled keeps its producer's context, or has none.
    assert_eq!(s.handler.calls_of(0)[0].header("traceparent"), None);
    let passed_on = format!("00-{OTHER_TRACE}-{PRODUCER}-00");
    assert_eq!(s.handler.calls_of(2)[0].header("traceparent"), Some(&*passed_on));

    let logs: String = processes.iter().map(Process::log).collect();
    let parse = |line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"));
    let lines: Vec<Value> = logs.lines().map(parse).collect();
    let failure = lines.iter().find(|line| line["attempt"] == 1).expect("the failure is logged");
    assert_eq!((&failure["trace_id"], &failure["level"]), (&json!(TRACE), &json!("WARN")));
    assert_eq!(failure["span"]["queue"], "jobs");
}

#[test]
fn the_standard_variables_choose_the_collector_the_protocol_and_the_sample() {
    let (s, collector) = (Scenario::new(), Collector::default());
    s.config.set("telemetry", json!({ "otlp": Collector::down().grpc_url(), "sample": 0 }));
    let mut produced = 0;
    // The three messages of a round: without a context, sampled, and not sampled.
    let mut round = |variables: &[(&str, &str)]| {
        let first = produced;
        produced += 3;
        s.send([Record::numbered(first), traced(first + 1), unsampled(first + 2)]);
        drain_with(&s, variables).wait().assert_code(0);
        let mut spans = collector.named("handle");
        spans.retain(|span| span.offset() >= first);
        spans
    };
    let (grpc, http) = (collector.grpc_url(), collector.http_url());
    let key = ("OTEL_EXPORTER_OTLP_HEADERS", "x-api-key=a%20b,x-tenant=t");

    let by_grpc = round(&[
        ("OTEL_EXPORTER_OTLP_ENDPOINT", grpc.trim_start_matches("http://")),
        ("OTEL_EXPORTER_OTLP_INSECURE", "true"),
        ("OTEL_TRACES_SAMPLER", "parentbased_traceidratio"),
        ("OTEL_TRACES_SAMPLER_ARG", "1"),
        ("OTEL_RESOURCE_ATTRIBUTES", "deployment.environment.name=staging"),
        key,
    ]);
    assert_eq!(offsets(&by_grpc), [0, 1].into());
    assert_eq!(by_grpc[0].get("deployment.environment.name"), "staging");
    assert_eq!(by_grpc[0].get("service.name"), "offramp-worker");
    let stages = collector.named("stage");
    assert_eq!(stages.iter().find(|span| span.offset() == 0).unwrap().parent, "");

    let by_http = round(&[
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &http),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"),
        ("OTEL_TRACES_SAMPLER", "always_on"),
        ("OTEL_SERVICE_NAME", "mailer"),
        key,
    ]);
    assert_eq!(offsets(&by_http), [3, 4, 5].into());
    assert_eq!(by_http[0].get("service.name"), "mailer");
    for span in [&by_grpc[0], &by_http[0]] {
        assert_eq!(span.headers["x-api-key"], "a b");
        assert_eq!(span.headers["x-tenant"], "t");
    }

    for off in [("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_SAMPLER", "always_off")] {
        assert!(round(&[("OTEL_EXPORTER_OTLP_ENDPOINT", &grpc), off]).is_empty(), "{off:?}");
    }
    for (name, value) in [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_TRACES_SAMPLER", "jaeger_remote"),
    ] {
        drain_with(&s, &[(name, value)]).wait().assert_code(2).assert_says(&[name, value, "use"]);
    }
}

#[test]
fn work_waits_for_no_collector_and_tracing_resumes_by_itself() {
    let (s, mut collector) = (Scenario::new(), Collector::down());
    s.config.set("telemetry", json!({ "otlp": collector.grpc_url(), "sample": 1 }));
    s.set("handler", json!({ "type": "noop" }));
    // A queue that a few messages fill, and an export that outlasts the test.
    let variables = [("OTEL_BSP_MAX_QUEUE_SIZE", "64"), ("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000")];
    let process = s.spawn(s.command("offramp").arg("run").envs(variables));
    s.produce(0..500);
    s.await_drained();
    process.await_log("waiting for the trace collector");

    collector.start();
    let mut produced = 500;
    let mut produce_until = |what, done: &dyn Fn() -> bool| {
        s.until(what, || {
            s.produce(produced..produced + 1);
            produced += 1;
            done()
        });
    };
    produce_until("a request that hangs", &|| !collector.named("stage").is_empty());
    s.produce(0..2_000);
    s.await_drained();
    assert!(collector.named("stage").len() <= 64, "the export was not stuck");

    collector.answer();
    let end = s.kafka.ends(&s.topic)[0] as u64;
    produce_until("spans of new messages", &|| {
        offsets(&collector.named("commit")).last() >= Some(&end)
    });
    process.await_log("(work goes on) is back");
    // With a full queue, spans are dropped; they do not each get a line.
    assert!(process.log().lines().count() < 50, "{}", process.log());
    process.stop();
}

#[test]
fn a_collector_that_hangs_does_not_hold_up_the_exit() {
    let (s, mut collector) = (Scenario::new(), Collector::down());
    collector.start();
    s.config.set("telemetry", json!({ "otlp": collector.grpc_url(), "sample": 1 }));
    s.produce(0..10);
    drain_with(&s, &[("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000")]).wait().assert_code(0);
    s.handler.assert_each_once(0..10);
    assert!(!collector.spans().is_empty());
}

#[test]
fn no_secret_is_exported() {
    let (broker, collector) = (SecuredKafka::new("hunter1"), Collector::default());
    let s = Scenario::builder().kafka(broker.kafka.clone()).build();
    broker.grant("Read", "topic", &s.topic);
    broker.grant("Read", "group", s.group.name());
    broker.grant("Read", "group", s.ingest_group().name());
    broker.grant("Create", "topic", &s.dead_letter_topic());
    broker.grant("Write", "topic", &s.dead_letter_topic());
    let login = json!({
        "security.protocol": "SASL_SSL", "ssl.ca.location": broker.certificates.ca,
        "sasl.mechanism": "PLAIN", "sasl.username": "offramp", "sasl.password": "hunter1",
    });
    s.config.set("kafka", json!({ "brokers": broker.sasl, "properties": login }));
    s.config.set("telemetry", json!({ "otlp": collector.grpc_url(), "sample": 1 }));
    s.redis.query::<()>(&["ACL", "SETUSER", "app", "on", ">hunter2", "~*", "+@all"]);
    s.set("handler.url", s.handler.url().replace("//", "//app:hunter3@") + "?key=hunter4");
    s.set("handler.headers.x-api-key", "hunter5").set("retry.max_attempts", 1);

    // One call succeeds, one fails, and the error of the one that is cut short names the handler.
    let gate = Gate::default();
    s.handler.reply(move |call| match call.number() {
        2 => Reply::ok().held_by(&gate),
        number => Reply::fail_if(number == 1),
    });
    s.produce(0..3);
    let mut run = s.command("offramp");
    run.args(["run", "--redis", &s.redis.url().replace("//", "//app:hunter2@")]);
    let run = s.spawn(run.env("OTEL_EXPORTER_OTLP_HEADERS", "x-api-key=hunter6"));
    s.await_committed(0, 2);
    let call = s.await_call_of(2);
    s.handler.stop();
    run.await_log("/0/2 failed");
    // Over a reused connection, that call counts as one that never arrived, and is tried again.
    s.handler.reply(|_| Reply::ok());
    s.handler.start();
    s.until("the commit spans", || collector.named("commit").len() == 3);
    run.stop();

    let exported = collector.text();
    let handler = s.handler.url().replace("http://", "").replace('/', ": ");
    for part in ["stage", "wait", "handle", "500", &handler] {
        assert!(exported.contains(part), "no {part} in {exported}");
    }
    let encoded_login = call.header("authorization").unwrap().strip_prefix("Basic ").unwrap();
    assert!(!exported.contains("hunter") && !exported.contains(encoded_login), "{exported}");
}
