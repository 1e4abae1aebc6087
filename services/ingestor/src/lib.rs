//! Offramp's ingestor: stages Kafka batches in Redis.
