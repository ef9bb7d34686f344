--include tasks/breaker
-- Resets the circuit breaker.
reset_breaker()
