#!/bin/bash
grep -c ^ERROR server.txt > answer.txt
