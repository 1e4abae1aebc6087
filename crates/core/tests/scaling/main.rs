//! Tests of the autoscaler: single examples, and a closed loop with simulated loads.

mod cases;
mod loads;
mod simulator;
