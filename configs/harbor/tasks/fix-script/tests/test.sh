#!/bin/bash
if [ "$(sh /app/double.sh 21) $(sh /app/double.sh 5)" = "42 10" ]; then
    echo 1 > /logs/verifier/reward.txt
else
    echo 0 > /logs/verifier/reward.txt
fi
