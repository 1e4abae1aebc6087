-- Read how far the upgrade from format 1 has come. Writes nothing.
--
-- Reply  time, 1 if the queue's state is still in format 1, the records of format 1's processes
return { micros, has_old_state and 1 or 0, call('HVALS', old.processes) }
