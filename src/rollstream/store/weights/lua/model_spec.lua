-- Stores the engines' description of their model, which is the payload.
call('HSET', K.weights, 'intake', ARGV[2])
