//! Traces, read back from real Jaeger.

use offramp_tests::{Certificates, Jaeger, Process, Record, SERVICES, Scenario, curl_json};
use serde_json::Value;

use crate::traces::{PRODUCER, TRACE, traced};

/// In the order of [`SERVICES`].
const SPANS: [&str; 4] = ["stage", "wait", "handle", "commit"];

fn await_trace(s: &Scenario, jaeger: &Jaeger, id: &str) -> Value {
    s.await_some("the whole trace", || {
        let trace =
            curl_json(&[&format!("{}/api/traces/{id}", jaeger.query_url)])?["data"][0].take();
        (trace["spans"].as_array()?.len() == SPANS.len()).then_some(trace)
    })
}

#[test]
#[ignore = "needs Jaeger"]
fn jaeger_shows_four_processes_under_the_producers_span() {
    let (s, jaeger) = (Scenario::new(), Jaeger::new(&[]));
    s.config.set("telemetry.otlp", format!("http://127.0.0.1:{}", jaeger.grpc_port()));
    s.send([traced(0)]);
    let processes = SERVICES.map(|name| s.spawn(&mut s.command(&format!("offramp-{name}"))));

    let trace = await_trace(&s, &jaeger, TRACE);
    let named =
        |name| trace["spans"].as_array().unwrap().iter().find(|s| s["operationName"] == name);
    let spans = SPANS.map(|name| named(name).unwrap_or_else(|| panic!("no {name} in {trace}")));
    for ((span, service), process) in spans.iter().zip(SERVICES).zip(&processes) {
        let parent =
            if service == "ingestor" { PRODUCER } else { spans[0]["spanID"].as_str().unwrap() };
        assert_eq!(span["references"][0]["spanID"], parent, "{trace}");
        let source = &trace["processes"][span["processID"].as_str().unwrap()];
        assert_eq!(source["serviceName"], format!("offramp-{service}"));
        let tags = source["tags"].as_array().unwrap();
        let instance = tags.iter().find(|tag| tag["key"] == "service.instance.id").unwrap();
        assert!(instance["value"].as_str().unwrap().ends_with(&format!(":{}", process.id())));
    }
    let passed_on = format!("00-{TRACE}-{}-01", spans[2]["spanID"].as_str().unwrap());
    assert_eq!(s.handler.calls()[0].header("traceparent"), Some(&*passed_on));
    processes.iter().for_each(Process::stop);
}

#[test]
#[ignore = "needs Jaeger"]
fn both_protocols_reach_a_collector_that_wants_a_client_certificate() {
    let (s, Certificates { ca, server, client, .. }) = (Scenario::new(), Certificates::new());
    let files = [("cert", &server.certificate), ("key", &server.key), ("client_ca", &ca)];
    let secure = |protocol| {
        files.map(|(kind, path)| {
            format!("--set=receivers.otlp.protocols.{protocol}.tls.{kind}_file={path}")
        })
    };
    let jaeger = Jaeger::new(&[secure("grpc"), secure("http")].concat());

    for (protocol, port) in [("grpc", jaeger.grpc_port()), ("http/protobuf", jaeger.http_port)] {
        let id = format!("{}{port:05}", &TRACE[5..]);
        s.send([Record::numbered(0).header("traceparent", format!("00-{id}-{PRODUCER}-01"))]);
        let settings = [
            ("ENDPOINT", format!("https://localhost:{port}")),
            ("PROTOCOL", protocol.to_owned()),
            ("CERTIFICATE", ca.clone()),
            ("CLIENT_CERTIFICATE", client.certificate.clone()),
            ("CLIENT_KEY", client.key.clone()),
        ];
        let variables = settings.map(|(name, value)| (format!("OTEL_EXPORTER_OTLP_{name}"), value));
        let process = s.spawn(s.command("offramp").arg("run").envs(variables));
        await_trace(&s, &jaeger, &id);
        process.stop();
    }
}
