use super::*;

fn redis(url: &str) -> crate::Secret {
    config(&format!("redis.url = '{url}'\n{QUEUE}"), &[]).redis.url
}

#[test]
fn a_variable_is_read_only_when_its_setting_is_used() {
    let error = ["redis.url", "NOT_SET_HERE is not set", "line 1"];
    assert_refused(redis("${NOT_SET_HERE}").expose(), &error);
    let path = std::env::var("PATH").unwrap();
    assert_eq!(redis("redis://${PATH}/$${A}").expose().unwrap(), format!("redis://{path}/${{A}}"));
    assert_refused(redis("${PATH}").expose(), &["must start with redis://"]);
}

#[test]
fn a_url_shows_its_address_and_no_more() {
    for (url, shown) in [
        ("redis://me:hunter2@db:6379/2", "redis://db:6379/2"),
        ("redis://:hun@ter/2@db", "redis://db"),
        ("redis://db?password=hunter2", "redis://db"),
        ("redis://db?password=a@hunter2", "redis://***"),
        ("redis://db/hook/${PATH}", "redis://db"),
        ("redis+sentinel://:hunter2@a:1,b:2/main", "redis+sentinel://a:1,b:2/main"),
    ] {
        assert_eq!(redis(url).to_string(), shown);
    }
}

#[test]
fn the_whole_configuration_can_be_printed() {
    let all = config(
        "kafka.properties.sasl.password = 'hunter2'\nconsole.token = 'hunter2'\n\
         nats.url = 'nats://hunter2@a'\ntelemetry.otlp = 'https://a?key=hunter2'\n\
         [queues.a]\ntopics = 'a'\nhandler = { type = 'exec', command = ['x', 'hunter2'] }\n\
         [queues.b]\ntopics = 'b'\n\
         handler = { type = 'http', url = 'http://:hunter2@a', headers.a = 'hunter2' }\n\
         [queues.c]\ntopics = 'c'\n\
         handler = { type = 'postgres', url = 'host=a password=hunter2', statement = 'x' }",
        &[],
    );
    let printed = format!("{all:?}");
    assert!(printed.contains("sasl.password") && !printed.contains("hunter2"), "{printed}");
}

#[test]
fn the_variables_of_secret_settings_are_listed_even_if_overridden() {
    let all = config(
        "kafka = { brokers = '${BROKERS}', properties.sasl.password = '${KAFKA}' }\n\
         Redis.URL = '${OVERRIDDEN}'\nscaler = { type = 'command', command = ['${SCALER}'] }\n\
         [queues.a]\ntopics = 'a'\n\
         handler = { type = 'exec', command = ['${PROGRAM}'], env.A = '${PASSED_ON}' }\n\
         [queues.b]\ntopics = 'b'\n\
         handler = { type = 'http', url = '${URL}', headers.a = '${KEY}' }",
        &[("OFFRAMP_REDIS__URL", "redis://a"), ("OFFRAMP_REDIS__PREFIX", "mine")],
    );
    let expected = ["KAFKA", "KEY", "OFFRAMP_REDIS__URL", "OVERRIDDEN", "SCALER", "URL"];
    assert_eq!(Vec::from_iter(all.secret_variables), expected);
}
