//! Redis under Sentinel, and Redis Cluster.

use offramp_tests::{Call, QUEUE, Redis, RedisCluster, RedisSentinels, Scenario, free_port, wait};

use crate::common::{scripts_run, seconds};

fn assert_no_attempt_was_spent(s: &Scenario) {
    assert_eq!(s.handler.count(|call: &Call| call.attempt() > 1), 0);
    assert_eq!((s.status().dead_total, s.dead_letters().len()), (0, 0));
}

/// Waits until the replica has all that the primary has now.
fn await_replica(primary: &Redis, replica: &Redis) {
    let written: u64 = primary.info("master_repl_offset");
    wait::until("the replica to catch up", || replica.info::<u64>("master_repl_offset") >= written);
}

/// Runs the services apart, until 100 messages are done and the calls of 20 more are open.
fn start_working(s: &Scenario) -> offramp_tests::Gate {
    let gate = s.handler.hold(|call| (100..120).contains(&call.number()));
    s.produce(0..120);
    s.run_apart();
    s.await_calls(120);
    s.await_committed(0, 100);
    gate
}

#[test]
fn every_service_leaves_a_deposed_primary_that_still_takes_writes() {
    let (s, fleet) = (Scenario::new(), RedisSentinels::new());
    let [old, new] = &fleet.nodes;
    s.config.set("redis.url", format!("redis+sentinel://{}", fleet.address()));
    let gate = start_working(&s);
    // Sentinel would demote it and close its clients' sockets; here it cannot.
    old.query::<()>(&["ACL", "SETUSER", "default", "-slaveof", "-replicaof", "-client", "-multi"]);
    fleet.sentinels[0].freeze();
    await_replica(old, new);

    fleet.fail_over(new);
    s.produce(120..200);
    gate.open();
    s.await_drained();
    s.await_status("all done, on the new primary", |queue| {
        queue.is_idle() && queue.done_total >= 200
    });
    s.until("every service to leave", || {
        let before = scripts_run(old);
        std::thread::sleep(seconds(1));
        scripts_run(old) == before
    });
    assert_eq!(old.info::<String>("role"), "master");
    s.handler.assert_none_lost(0..200);
    assert_no_attempt_was_spent(&s);
}

#[test]
fn every_service_leaves_a_frozen_primary_and_needs_no_sentinel_afterwards() {
    let (s, fleet) = (Scenario::new(), RedisSentinels::new());
    let [old, new] = &fleet.nodes;
    s.config.set("redis.url", format!("redis+sentinel://{}", fleet.address()));
    let gate = start_working(&s);
    await_replica(old, new);

    old.freeze();
    fleet.fail_over(new);
    s.produce(120..200);
    gate.open();
    s.await_drained();
    assert_no_attempt_was_spent(&s);

    fleet.sentinels.iter().for_each(|sentinel| sentinel.kill());
    s.produce(200..220);
    s.await_drained();
    s.handler.assert_none_lost(0..220);
}

#[test]
fn check_tells_what_is_wrong_with_a_sentinel() {
    let s = Scenario::new();
    s.redis.query::<()>(&["ACL", "SETUSER", "app", "on", ">hunter1", "~*", "+@all"]);
    let least = "+sentinel|master +sentinel|get-master-addr-by-name";
    let file = format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel monitor lost 127.0.0.1 {} 1\n\
         user default off\nuser app on >hunter1 {least}\nuser watch on >hunter2 {least}\n",
        s.redis.port(),
        free_port()
    );
    let sentinel = Redis::with_file(&file, &["--sentinel"]);
    let check = |login: &str, service: &str| {
        s.config
            .set("redis.url", format!("redis+sentinel://{login}{}/{service}", sentinel.address()));
        let output = s.offramp(&["check"]);
        assert!(!output.text().contains("hunter"), "{}", output.text());
        output
    };
    check("app:hunter1@", "main").assert_code(0);
    check("app:hunter1@", "mian").assert_code(1).assert_says(&["the primary's name"]);
    check("app:hunter1@", "lost").assert_code(1).assert_says(&["announces an address"]);
    check("", "main").assert_code(1).assert_says(&["redis.sentinel_password"]);
    s.config.set("redis.sentinel_user", "watch");
    s.config.set("redis.sentinel_password", "hunter2");
    check("", "main").assert_code(0);
    check("app:hunter3@", "main").assert_code(1).assert_says(&["password in redis.url"]);
}

#[test]
fn a_queue_follows_its_slot_to_another_node_and_then_to_that_nodes_replica() {
    let (s, cluster) = (Scenario::new(), RedisCluster::new());
    let [_, second, replica] = &cluster.nodes;
    s.config.set("redis.url", second.url());
    s.offramp(&["check"]).assert_code(1).assert_says(&["redis+cluster://"]);
    s.config.set("redis.url", format!("redis+cluster://{}", cluster.address()));
    second.query::<()>(&["CONFIG", "SET", "maxmemory-policy", "allkeys-lru"]);
    // Long enough that no claim lapses on a busy machine, so that any repeat is the migration's.
    s.set("lease", "6s");
    let gate = start_working(&s);
    assert!(s.status().problem("redis_evicting").is_none());

    cluster.migrate(&format!("{{{QUEUE}}}"), || {
        s.produce(120..200);
        s.offramp(&["status"]).assert_says(&["migrating"]);
        wait::throughout(seconds(7), "nothing new starts", || s.handler.count(|_| true) == 120);
    });
    s.await_successes(180);
    gate.open();
    s.await_drained();
    s.handler.assert_each_once(0..200);
    s.await_problem("redis_evicting");

    await_replica(second, replica);
    second.kill();
    replica.query::<()>(&["CLUSTER", "FAILOVER", "TAKEOVER"]);
    s.produce(200..250);
    s.await_drained();
    s.handler.assert_each_once(0..250);
    s.await_no_problem("redis_evicting");
    assert_no_attempt_was_spent(&s);
}
