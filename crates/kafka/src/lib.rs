//! Internal to Offramp: the only user of rdkafka.
