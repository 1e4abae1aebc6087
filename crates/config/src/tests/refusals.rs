use super::*;

#[track_caller]
fn check(text: &str, parts: &[&str]) {
    assert_refused(load(&Loader::default(), Some(text), &[]), parts);
}

#[test]
fn a_wrong_line_is_named_with_its_remedy() {
    for (line, setting, remedy) in [
        ("concurency = 3", "concurency", "did you mean \"concurrency\"?"),
        ("max_attempts = 3", "max_attempts", "belongs at queues.NAME.retry.max_attempts"),
        ("Max-Attempts = 3", "max-attempts", "belongs at queues.NAME.retry.max_attempts"),
        ("concurrency = 0", "concurrency", "from 1 to"),
        ("concurrency = [1]", "concurrency", "not a list"),
        ("order = 'keys'", "order", "one of: auto, none, key, partition"),
        ("timeout = 30", "timeout", "write 30s"),
        ("timeout = '0s'", "timeout", "at least 1ms"),
        ("lease = '1ms'", "lease", "at least 500ms"),
        ("max_staged = '128M'", "max_staged", "128MB or 128MiB"),
        ("rate_limit = 500", "rate_limit", "500/s"),
        ("partitions = []", "partitions", "leave it out"),
        ("partitions = [-1]", "partitions", "from 0"),
        ("partitions = { u = [1] }", "partitions.u", "not a topic of this queue"),
        ("delivery = 'exactly-once'", "delivery", "needs a postgres or rust handler"),
        ("ingest_group = 'q'", "ingest_group", "is also queues.q.group"),
        ("retry = 3", "retry", "must be a table"),
        ("retry.dead_letter = 't'", "retry.dead_letter", "would run again"),
        ("retry = { backoff = '2s', max_backoff = '1s' }", "retry.max_backoff", "at least"),
        ("retry.max_attempts = 3\ndelivery = 'at-most-once'", "retry.max_attempts", "one attempt"),
        ("scale.min = 11", "scale.min", "raise max"),
        ("priority.levels = ['a', 'b']", "priority.default", "one of: a, b"),
        ("priority.levels = 'a,b,c,d,e,f,g,h,i'", "priority.levels", "1 to 8"),
        ("priority.levels = ['a', 'A']", "priority.levels", "twice"),
        ("priority.field = 'a.b'", "priority.field", "\"/a/b\""),
        ("priority.weights = [1]", "priority.weights", "for each of: high, normal, low"),
        ("coalesce = 'key'\norder = 'partition'", "coalesce", "needs key order"),
        ("filter = {}", "filter", "add only or except"),
        ("filter.only.type = 'a'", "filter.only.type", "\"/type\""),
        ("filter.only.key = 1.0", "filter.only.key", "in quotes"),
        ("filter.only.key = [1, 1.10]", "filter.only.key", "in quotes"),
        ("filter.except.key = []", "filter.except.key", "add a value"),
        ("tenant.concurrency = 2", "tenant.field", "as in field = \"/tenant\""),
        ("tenant.field = 'org'", "tenant.field", "header:NAME"),
        ("tenant = { field = 'key', weight = 2 }", "tenant.weight", "overrides.NAME.weight"),
        (
            "tenant = { field = 'key', overrides.A.weight = 1001 }",
            "tenant.overrides.A.weight",
            "from 1 to 1000",
        ),
        ("group = '${NOT_SET_HERE}'", "group", "NOT_SET_HERE is not set"),
    ] {
        let setting = format!("queues.q.{setting}: ");
        check(&format!("{QUEUE}{line}"), &[&setting, remedy, "(conf/offramp.toml line 4)"]);
    }
}

#[test]
fn a_wrong_handler_is_refused() {
    for (handler, error) in [
        ("{}", "handler.type: is missing"),
        ("{ typ = 'http' }", "did you mean \"type\"?"),
        ("{ type = 'grpc' }", "one of: http, exec"),
        ("{ type = 'http' }", "handler.url: is missing"),
        ("{ type = 'http', url = 'host/?key=hunter2' }", "must start with http://"),
        ("{ type = 'http', url = 'http://a:hunter2/' }", "is not a URL"),
        ("{ type = 'http', url = 'http://a', ca_file = 'x' }", "no effect without TLS"),
        ("{ type = 'http', url = 'http://a', headers.Offramp-Key = 'x' }", "Offramp sets"),
        ("{ type = 'http', url = 'http://a', headers.a = \"hunter2\\nb: c\" }", "line break"),
        ("{ type = 'http', url = 'http://a', busy_statuses = [600] }", "from 200 to 599"),
        ("{ type = 'http', url = 'http://a', done_statuses = [101] }", "from 200 to 599"),
        ("{ type = 'http', url = 'http://a', reject_statuses = ['4xx'] }", "from 200 to 599"),
        (
            "{ type = 'http', url = 'http://a', busy_statuses = [409], done_statuses = [409] }",
            "handler.done_statuses: 409 is also in busy_statuses",
        ),
        ("{ type = 'http', url = 'http://{key}/hunter2' }", "cannot stand in the host"),
        ("{ type = 'http', url = 'http://a/{hunter2}' }", "%7B and %7D"),
        ("{ type = 'http', url = 'http://a/{key}', batch = 2 }", "or remove batch"),
        ("{ type = 'http', url = 'http://a', cloudevents = true, batch = 2 }", "or remove batch"),
        ("{ type = 'http', url = 'http://a', on_tombstone = {}, batch = 2 }", "or remove batch"),
        ("{ type = 'http', url = 'http://a', on_tombstone = 'drop' }", "not one of: skip"),
        ("{ type = 'http', url = 'http://a', on_tombstone.metod = 'put' }", "mean \"method\""),
        ("{ type = 'http', url = 'http://a', method = 'GET' }", "one of: POST, PUT"),
        (
            "{ type = 'postgres', url = 'host=a', statement = 'x', on_tombstone = { statement = 'y', params = ['/id'] } }",
            "write key or key:/POINTER",
        ),
        ("{ type = 'exec', command = 'run --token hunter2' }", "no shell splits it"),
        ("{ type = 'exec', command = [] }", "name a program"),
        ("{ type = 'exec', command = ['sh', '${A:-b}'] }", "write $${"),
        ("{ type = 'exec', url = 'http://a' }", "type \"exec\" takes only: command"),
    ] {
        check(&format!("[queues.q]\ntopics = ['t']\nhandler = {handler}"), &[error, "line 3"]);
    }
}

#[test]
fn a_wrong_server_is_refused() {
    for (line, error) in [
        ("kafak.brokers = 'a'", "did you mean \"kafka\"?"),
        ("kafka.brokers = 'me:hunter2@a:9092'", "credentials go in kafka.properties"),
        ("kafka.properties.'enable.auto.commit' = true", "Offramp itself commits"),
        ("kafka.properties.'topic.auto.offset.reset' = 'latest'", "use queues.NAME.start"),
        ("kafka.properties.acks = 1", "must be \"all\""),
        ("redis.url = 'me:hunter2@db'", "must start with redis://"),
        ("redis.url = redis://:hunter2@db", "go in quotes"),
        ("redis.prefix = '{a}'", "only letters"),
        ("telemetry.sample = 2", "from 0 to 1"),
        ("console.listen = '0.0.0.0:80'", "console.token must be set"),
        ("console.token = ' '", "would let anyone in"),
        ("scaler = { type = 'command', command = ['true'] }", "{desired}"),
    ] {
        check(&format!("{line}\n{QUEUE}"), &[error, "line 1"]);
    }
}

#[test]
fn wrong_queues_are_refused() {
    check("", &["has no queue"]);
    check("[queues.q]\nhandler.type = 'noop'", &["queues.q.topics: is missing", "line 1"]);
    check(&QUEUE.replace(".q]", ".Emails]"), &["lower-case"]);
    check(&QUEUE.replace("'t'", "'t*'"), &["^ to start a pattern"]);
    check(&QUEUE.replace("'t'", "'^t('"), &["not a regular expression"]);
    check(&QUEUE.replace("'t'", "'q.redrive'"), &["is a redrive topic"]);
    let long = format!("{QUEUE}tenant.field = 'key'\ntenant.overrides.{} = {{}}", "a".repeat(257));
    check(&long, &["more than 256 bytes", "line 5"]);
    check(&format!("{QUEUE}Topics = ['u']"), &["set twice"]);
    let second = QUEUE.replace(".q]", ".r]");
    check(&format!("{QUEUE}{second}group = 'q'"), &["queues.r.group", "queues.q.group", "line 7"]);
    assert_refused(config(QUEUE, &[]).queue("qq"), &["no queue is named \"qq\"", "\"q\""]);
}

#[test]
fn input_past_a_limit_is_refused() {
    assert_refused(File::read("/dev/zero".as_ref()).map(|_| ()), &["limit of 1 MiB"]);
    check(&format!("a = {}", "[".repeat(100_000)), &["not valid TOML"]);
    let absent = Loader { path: Some("absent.toml".into()), ..Loader::default() };
    assert_refused(absent.load(), &["absent.toml does not exist"]);
}
