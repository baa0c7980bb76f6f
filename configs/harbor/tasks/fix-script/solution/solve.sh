#!/bin/bash
sed -i 's/+/*/' double.sh
